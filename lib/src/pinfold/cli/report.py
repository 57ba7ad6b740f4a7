"""Write a page on a store's runs that opens offline; or its table, or its loss curves.

The ending of --output picks the form: .html, .csv, .md, .png, .svg or .pdf.

examples:
  pinfold report experiments/exp108/runs
  pinfold report s3://bucket/runs --only 'wide-*' --output wide.csv
"""

import argparse
import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path

from pinfold.analysis import plots
from pinfold.analysis.overview import Stored, overview, read_runs, read_store, with_evaluations
from pinfold.analysis.scores import by_model, describe_scores, score_matrix
from pinfold.analysis.tables import as_csv, as_markdown, short_path
from pinfold.backends.profiles import load_cluster
from pinfold.cli.command import Result
from pinfold.cli.selection import Selection
from pinfold.graph.planning.plans import workable_among
from pinfold.graph.scheduling.starting import distinct
from pinfold.nodes.train.plan.plans import runs_among
from pinfold.spec.errors import InputError, list_choices
from pinfold.store.credentials import credentials_problem
from pinfold.store.location import Location
from pinfold.store.runs import NodeFolder, Store
from pinfold.store.scores import Evaluation, ScoreIndex, evaluations_in, without_superseded
from pinfold.workspace.results import Results, current_among, evaluations_among

_ENDINGS = (".html", ".csv", ".md", *plots.SUFFIXES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("stores", nargs="*", default=["runs"], metavar="STORE", help="default: runs")
    add("--only", action="append", metavar="GLOB", help="some runs, by name or id")
    add("--output", metavar="FILE", help="default: report.html")
    add("--cluster", metavar="NAME|FILE", help="take S3 settings from a profile")


def run(options: argparse.Namespace) -> Result:
    file = _output(options.output)
    if options.cluster:
        load_cluster(options.cluster, Path.cwd())
    for problem in filter(None, map(credentials_problem, options.stores)):
        raise InputError(problem)
    runs, artifacts, evaluations = [], [], []
    for url in dict.fromkeys(options.stores):
        (store := Store.open(url)).check_reachable()
        found = [] if options.only else list(map(store.artifacts.run, store.artifacts.run_ids()))
        runs += read_store(url, may_be_empty=bool(found))
        artifacts += found
        evaluations += evaluations_in(store)
    for pattern in options.only or ():
        if not any(_matches(one, pattern) for one in runs):
            choices = list_choices(pattern, dict.fromkeys(one.name for one in runs[:50]))
            raise InputError(f"--only {pattern!r} matches no run. {choices}")
    runs = [one for one in runs if any(_matches(one, p) for p in options.only or ["*"])]
    evaluations = without_superseded(_of_runs(evaluations, runs) if options.only else evaluations)
    # The latest of each name come first, and so are what the others are compared with.
    latest = {one.name: one.model for one in evaluations}
    evaluations.sort(key=lambda one: one.model != latest[one.name])
    return _write(file, ", ".join(options.stores), runs, artifacts, evaluations)


def launcher_verb(selection: Selection) -> Result:
    file, picked = _output(selection.options["output"]), selection.everything()
    plans = distinct(workable_among(picked.values()))
    runs = read_runs(plan.folder for plan in runs_among(plans))
    artifacts = [p.folder for p in plans if not p.node.trains and p.folder.status().record]
    # With what `evaluate` and `sample` have found: of these runs, and of published models.
    site, stored = selection.site, evaluations_in(selection.site.store)
    published = [
        one
        for one in stored
        if not (selection.options.only or one.record["scored"]["weights_sha256"])
        and (one.record.get("experiment"), one.record.get("scale"))
        == (site.project.name, site.scale)
    ]
    own = evaluations_among(plans)
    # A model's folder may have been rewritten since, or its node made again.
    latest = {one.name: one.model for one in (*published, *own)}
    published = [one for one in published if one.model == latest[one.name]]
    # First for the models' order and names, and again so that no other replaces their sets.
    evaluations = [*own, *published, *_of_runs(stored, runs), *own]
    evaluations = current_among(site, list(picked.values()), evaluations)
    runs = with_evaluations(runs, evaluations)
    if not (runs or artifacts or evaluations):
        raise InputError(
            "These runs have not started. Give the options that they were run with, or see the "
            "whole store with `uv run pinfold report`."
        )
    result = _write(file, site.project.name, runs, artifacts, evaluations)
    described = Results(list(map(selection.describe, plans)), "")
    return Result(result.text, result.data | described.to_dict())


def _of_runs(evaluations: Sequence[Evaluation], runs: Sequence[Stored]) -> list[Evaluation]:
    """At any step."""
    index = ScoreIndex(evaluations)
    return [
        one
        for run in runs
        if evaluations and (record := run.status.record)
        for step in sorted(
            {*run.folder.checkpoints.steps(), *(e["step"] for e in record["exports"].values())}
        )
        for one in index.of(run.folder, record, step)
    ]


def _matches(one: Stored, pattern: str) -> bool:
    return fnmatch.fnmatchcase(one.name, pattern) or pattern == one.folder.location.name


def _output(given: str | None) -> Path:
    file = Path(os.path.expanduser(given or "report.html"))
    if file.suffix.lower() not in _ENDINGS or file.is_dir():
        raise InputError(f"--output takes a file that ends in one of: {', '.join(_ENDINGS)}.")
    if not file.parent.is_dir():
        raise InputError(f"--output: there is no folder {file.parent}. Create it.")
    return file.absolute()


def _write(
    file: Path,
    title: str,
    runs: Sequence[Stored],
    artifacts: Sequence[NodeFolder],
    evaluations: Sequence[Evaluation],
) -> Result:
    from pinfold.analysis.curves import curves_of
    from pinfold.analysis.page import page

    ending, rows, models = file.suffix.lower(), overview(runs), by_model(evaluations)
    if not runs and ending != ".html":
        raise InputError(f"No run has started, and a {ending} report shows only runs. Use .html.")
    if ending in plots.SUFFIXES:
        plots.plot_losses(str(file), [(one.name, curves_of(one)) for one in runs])
    else:
        table = as_csv if ending == ".csv" else as_markdown
        text = page(title, runs, artifacts, models) if ending == ".html" else table(rows)
        if ending == ".md" and (scores := score_matrix(models)):
            text += f"\n{as_markdown(scores)}"
        Location.parse(file).write(text.encode(errors="replace"))
    data = {"output": str(file), "table": rows, "scores": describe_scores(models)}
    return Result(f"Wrote {short_path(str(file))}.", data)

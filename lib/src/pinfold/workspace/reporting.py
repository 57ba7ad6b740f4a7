"""The verb `report`, on an experiment's nodes or on whole stores."""

import fnmatch
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.analysis import plots
from pinfold.analysis.overview import Stored, overview, read_runs, read_store, with_evaluations
from pinfold.analysis.scores import ModelScore, by_model, describe_scores, score_matrix
from pinfold.analysis.summary import NodeSummary
from pinfold.analysis.tables import TableRow, as_csv, as_markdown, short_path
from pinfold.backends.profiles import load_cluster
from pinfold.graph.planning.plans import workable_among
from pinfold.graph.scheduling.starting import distinct
from pinfold.nodes.train.plan.plans import runs_among
from pinfold.spec.errors import InputError, list_choices
from pinfold.store.credentials import credentials_problem
from pinfold.store.location import Location
from pinfold.store.runs import NodeFolder, Store
from pinfold.store.scores import Evaluation, ScoreIndex, evaluations_in, without_superseded
from pinfold.workspace.experiment import Experiment
from pinfold.workspace.result import Result
from pinfold.workspace.results import Results, current_among, evaluations_among
from pinfold.workspace.selection import PickedNodes, Wanted

_ENDINGS = (".html", ".csv", ".md", *plots.SUFFIXES)


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Result):
    output: str
    table: list[TableRow]
    scores: list[ModelScore]


@dataclass(frozen=True, kw_only=True, repr=False)
class NodeReport(Report, Results):
    """A report, with the nodes that it is about."""


def report_stores(
    stores: Sequence[str] = ("runs",),
    *,
    only: Sequence[str] = (),
    output: str | None = None,
    cluster: str | None = None,
) -> Report:
    """Write a page on some stores' runs that opens offline; or their table, or their curves."""
    file = output_file(output)
    if cluster:
        load_cluster(cluster, Path.cwd())
    if problem := next(filter(None, map(credentials_problem, stores)), None):
        raise InputError(problem)
    runs, artifacts, evaluations = [], [], []
    for url in dict.fromkeys(stores):
        (store := Store.open(url)).check_reachable()
        folders = [] if only else list(map(store.artifacts.run, store.artifacts.run_ids()))
        runs += read_store(url, may_be_empty=bool(folders))
        artifacts += folders
        evaluations += evaluations_in(store)
    for pattern in only:
        if not any(_matches(run, pattern) for run in runs):
            choices = list_choices(pattern, dict.fromkeys(run.name for run in runs[:50]))
            raise InputError(f"--only {pattern!r} matches no run. {choices}")
    runs = [run for run in runs if any(_matches(run, pattern) for pattern in only or ["*"])]
    evaluations = without_superseded(_of_runs(evaluations, runs) if only else evaluations)
    # The latest model of each name comes first, so that it is the baseline for the others.
    latest = {evaluation.name: evaluation.model for evaluation in evaluations}
    evaluations.sort(key=lambda evaluation: evaluation.model != latest[evaluation.name])
    return _write(file, ", ".join(stores), runs, artifacts, evaluations)


def report(workspace: Experiment, nodes: Wanted, *, output: str | None = None) -> NodeReport:
    """Write a page on these nodes that opens offline; or their table, or their curves."""
    file = output_file(output)
    with workspace.picking(nodes, "report") as picked:
        return _report_on(picked, file)


def _report_on(picked: PickedNodes, file: Path) -> NodeReport:
    plans = picked.everything()
    workable = distinct(workable_among(plans.values()))
    runs = read_runs(plan.folder for plan in runs_among(workable))
    artifacts = [p.folder for p in workable if not p.node.trains and p.folder.status().record]
    # Include what `evaluate` and `sample` have stored for these runs and for published models.
    context, stored = picked.context, evaluations_in(picked.context.store)
    published = [
        evaluation
        for evaluation in stored
        if not (picked.selection.only or evaluation.record["scored"]["weights_sha256"])
        and (evaluation.record.get("experiment"), evaluation.record.get("scale"))
        == (context.project.name, context.scale)
    ]
    planned = evaluations_among(workable)
    # A model's folder may have been rewritten since, or its node made again.
    latest = {evaluation.name: evaluation.model for evaluation in (*published, *planned)}
    published = [
        evaluation for evaluation in published if evaluation.model == latest[evaluation.name]
    ]
    # `planned` comes first to set the models' order and names, and last so that no other
    # evaluation replaces its sets.
    evaluations = [*planned, *published, *_of_runs(stored, runs), *planned]
    evaluations = current_among(context, list(plans.values()), evaluations)
    runs = with_evaluations(runs, evaluations)
    if not (runs or artifacts or evaluations):
        raise InputError(
            "These runs have not started. Give the options that they were run with, or see the "
            "whole store with `uv run pinfold report`."
        )
    can_grow = any(plan.node.grows for plan in plans.values())
    growing = [node for node in picked.results(plans) if "grown" in node] if can_grow else []
    result = _write(file, context.project.name, runs, artifacts, evaluations, growing)
    return NodeReport(nodes=[*map(picked.describe, workable), *growing], **vars(result))


def _of_runs(evaluations: Sequence[Evaluation], runs: Sequence[Stored]) -> list[Evaluation]:
    """Return the evaluations that score these runs, at any checkpoint or export."""
    index = ScoreIndex(evaluations)
    return [
        evaluation
        for run in runs
        if evaluations and (record := run.status.record)
        for step in sorted(
            {*run.folder.checkpoints.steps(), *(e["step"] for e in record["exports"].values())}
        )
        for evaluation in index.of(run.folder, record, step)
    ]


def _matches(run: Stored, pattern: str) -> bool:
    return fnmatch.fnmatchcase(run.name, pattern) or pattern == run.folder.location.name


def output_file(path: str | None) -> Path:
    file = Path(os.path.expanduser(path or "report.html"))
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
    growing: Sequence[NodeSummary] = (),
) -> Report:
    from pinfold.analysis.curves import curves_of
    from pinfold.analysis.page import page

    ending, rows, models = file.suffix.lower(), overview(runs), by_model(evaluations)
    if not runs and ending != ".html":
        raise InputError(f"No run has started, and a {ending} report shows only runs. Use .html.")
    if ending in plots.SUFFIXES:
        plots.plot_losses(str(file), [(run.name, curves_of(run)) for run in runs])
    else:
        table = as_csv if ending == ".csv" else as_markdown
        text = page(title, runs, artifacts, models, growing) if ending == ".html" else table(rows)
        if ending == ".md" and (scores := score_matrix(models)):
            text += f"\n{as_markdown(scores)}"
        Location.parse(file).write(text.encode(errors="replace"))
    text = f"Wrote {short_path(str(file))}."
    return Report(output=str(file), table=rows, scores=describe_scores(models), text=text)

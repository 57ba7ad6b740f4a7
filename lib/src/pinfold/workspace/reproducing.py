"""The verb `reproduce`, on an experiment's nodes, on stored nodes, or on committed results."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from pinfold.analysis.summary import with_fields
from pinfold.graph.planning.plans import Preparation
from pinfold.graph.scheduling.starting import distinct
from pinfold.project.packages.accelerators import accelerator_here
from pinfold.project.project import Project
from pinfold.project.published.restoring import restore_small_results
from pinfold.project.reproduce import contracts, remaking
from pinfold.project.reproduce.results import encode_results, read_results, results_file
from pinfold.project.reproduce.verdict import Verdict, compare_sweeps
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.store.location import Location
from pinfold.store.runs import Status
from pinfold.workspace.experiment import Experiment
from pinfold.workspace.projects import choose_projects, find_run, with_store
from pinfold.workspace.result import Result
from pinfold.workspace.results import Results
from pinfold.workspace.selection import Wanted

_log = logging.getLogger(__name__)

_WORST_LAST = ("identical", "within tolerance", "different")


@dataclass(frozen=True, kw_only=True, repr=False)
class Verdicts(Result):
    verdict: str
    """The worst of the runs' verdicts."""
    runs: list[Verdict]


@dataclass(frozen=True, kw_only=True, repr=False)
class NodeVerdicts(Results):
    """The nodes that were made again. Each summary also has the fields of its `Verdict`."""

    verdict: str


class ExperimentVerdicts(TypedDict):
    name: str
    scale: str
    verdict: str
    runs: list[Verdict]


@dataclass(frozen=True, kw_only=True, repr=False)
class CheckedResults(Result):
    verdict: str
    experiments: list[ExperimentVerdicts]


@dataclass(frozen=True, kw_only=True, repr=False)
class UpdatedResults(Result):
    written: list[str]


def reproduce(
    workspace: Experiment, nodes: Wanted, *, steps: int | None = None, chain: bool = False
) -> NodeVerdicts:
    """Make these nodes again from their records, and compare.

    `steps` checks only a run's first steps, and `chain` first makes again all that they came from.
    """
    with workspace.picking(nodes, "reproduce") as picked:
        context, every = picked.context, picked.everything().values()
        plans = distinct(p for p in every if p.node.has_job and not isinstance(p, Preparation))
        if unmade := [plan.node.label for plan in plans if not _has_begun(plan.folder.status())]:
            raise InputError(
                f"Not trained yet: {', '.join(unmade)}. Train them, or pick others with --only; an "
                "id from `status` reaches a run of an earlier pin."
            )
        extra = accelerator_here(context.project, context.lock) or ""
        folders = [plan.folder for plan in plans]
        verdicts = remaking.reproduce(folders, steps, None, extra, context.cluster.packages, chain)
        by_id = {verdict.id: dataclasses.asdict(verdict) for verdict in verdicts}
        summaries = [
            with_fields(summary, by_id[summary["id"]] | {"steps": summary.get("steps")})
            for summary in map(picked.describe, plans)
        ]
    return NodeVerdicts(nodes=summaries, **_outcome(verdicts))


def reproduce_stored(
    paths: Sequence[str],
    *,
    steps: int | None = None,
    tolerance: float | None = None,
    extra: str = "",
    packages: str | None = None,
    chain: bool = False,
) -> Verdicts:
    """Make stored nodes again, each with its own harness, lock and data, and compare."""
    folders = [find_run(with_store(path)) for path in paths]
    verdicts = remaking.reproduce(folders, steps, tolerance, extra, packages, chain)
    return Verdicts(runs=verdicts, **_outcome(verdicts))


def reproduce_results(
    experiments: Sequence[str] = (),
    *,
    every: bool = False,
    scale: str = "smoke",
    tolerance: float | None = None,
) -> CheckedResults:
    """Run experiments in their own environments, and compare with their committed results."""
    reports, lines = [], []
    for project in choose_projects(experiments, every):
        _log.info("Reproducing %s at the %s scale", project.name, scale)
        try:
            verdicts = _check(project, scale, tolerance)
        except PinfoldError as error:
            verdicts = [Verdict(scale, "", "different", 0, 0, reasons=[str(error)])]
        name, worst = project.name, _worst(verdicts)
        reports.append(ExperimentVerdicts(name=name, scale=scale, verdict=worst, runs=verdicts))
        lines += [f"{name} {verdict}" for verdict in verdicts]
    worst = _worst([verdict for report in reports for verdict in report["runs"]])
    if worst == "different":
        lines.append(f"If that is meant, record it: pinfold reproduce EXP --scale {scale} --update")
    return CheckedResults(
        verdict=worst, experiments=reports, text="\n".join(lines), succeeded=worst != "different"
    )


def update_results(
    experiments: Sequence[str] = (), *, every: bool = False, scale: str = "smoke"
) -> UpdatedResults:
    """Train one scale of some experiments, and write their `results/` anew."""
    projects = choose_projects(experiments, every, skip_frozen=True)
    files = [results_file(project.folder, scale) for project in projects]
    for project, file in zip(projects, files, strict=True):
        if file.exists():
            project.require_unfrozen()
    for project, file in zip(projects, files, strict=True):
        restore_small_results(project)
        outcomes = contracts.train(project.folder, scale, own_store=True).outcomes
        Location.parse(file).write(encode_results(scale, outcomes))
    written = list(map(str, files))
    return UpdatedResults(written=written, text="\n".join(f"Wrote {file}" for file in written))


def _worst(verdicts: Sequence[Verdict]) -> str:
    return max((run.verdict for run in verdicts), key=_WORST_LAST.index, default="different")


def _outcome(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    worst = _worst(verdicts)
    return {
        "verdict": worst,
        "text": "\n".join(map(str, verdicts)),
        "succeeded": worst != "different",
    }


def _has_begun(status: Status) -> bool:
    return bool(status.step or status.state == "done")


def _check(project: Project, scale: str, tolerance: float | None) -> list[Verdict]:
    committed = read_results(project.folder, scale, with_scores=True)
    if committed is None:
        raise PinfoldError(f"there is no {results_file(project.folder, scale)}")
    # A bump changes ids even if results stay the same, so only a frozen experiment's must match.
    restore_small_results(project)
    trained = contracts.train(project.folder, scale).outcomes
    return compare_sweeps(committed, trained, tolerance, ids_must_match=project.frozen)

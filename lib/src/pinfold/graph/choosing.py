"""Picking the winner of a `Best`, from its candidates' records."""

from collections.abc import Mapping
from typing import Any

from pinfold.analysis.comparable import unlike
from pinfold.graph.plans import Choice
from pinfold.objectives import objective_of
from pinfold.project.differences import facts
from pinfold.spec.artifact import Best
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.run import Run
from pinfold.store.documents import digest
from pinfold.store.records import Record
from pinfold.store.runs import NodeFolder, is_artifact

_METRICS = {
    "texts": ("loss", "loss_with_padding"),
    "tasks": ("accuracy", "accuracy_per_token", "loss"),
}


def choose(best: Best, candidates: Mapping[str, tuple[NodeFolder, Record]]) -> Choice:
    """Of equal values, the first in the list wins."""
    records = {name: record for name, (_, record) in candidates.items()}
    finished = {name: record for name, record in records.items() if record["state"] == "done"}
    for name, record in finished.items():
        if best.metric not in (final := record["final"]):
            choices = list_choices(best.metric, final) if final else "It has none."
            raise InputError(f"{best.name}: {name} has no metric {best.metric}. {choices}")
    check_comparable(best, {n: record for n, record in finished.items() if not is_artifact(record)})
    reported = {name: record["final"][best.metric] for name, record in finished.items()}
    values = {name: value for name, value in reported.items() if value is not None}
    if not values:
        raise InputError(
            f"{best.name} has no winner: every candidate diverged, or has no finite {best.metric}."
        )
    winner = (max if best.highest else min)(values, key=values.__getitem__)
    identity = digest([[one["id"] for one in records.values()], best.metric, best.highest])[:16]
    left_out = tuple(name for name in records if name not in values)
    return Choice(best, identity, winner, candidates[winner][0], left_out)


def check_metric(best: Best, candidate: object) -> None:
    """As far as a run's settings tell. The experiment's own code names its own metrics."""
    if not isinstance(candidate, Run) or candidate.torch or candidate.loss:
        return
    known = objective_of(candidate).metrics()
    for split in candidate.data.sources:
        kind, _, name = split.partition(".")
        scopes = {f"eval/{kind}/{one}" for one in (name, name.partition("/")[0])}
        known += [f"{scope}/{one}" for scope in scopes for one in _METRICS.get(kind, ())]
    if best.metric not in known:
        choices = list_choices(best.metric, known)
        raise InputError(f"{best.name}: {candidate.label} will have no {best.metric}. {choices}")


def check_comparable(best: Best, runs: Mapping[str, Mapping[str, Any]]) -> None:
    """Each has a `spec` and `inputs`."""
    known = {name: facts(run) for name, run in runs.items()}
    first = next(iter(known), "")
    for name in known:
        if apart := unlike(known[first], known[name], best.metric):
            raise InputError(
                f"{best.name} cannot compare {first} with {name} by {best.metric}: they differ in "
                f"{' and '.join(apart)}. Give it runs that are scored alike."
            )

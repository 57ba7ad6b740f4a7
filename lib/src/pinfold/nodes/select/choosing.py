"""Picking the winner of a `Best`, from its candidates' records."""

import statistics
from collections.abc import Mapping
from typing import Any

from pinfold.analysis.comparable import unlike
from pinfold.graph.planning.plans import ArtifactPlan, Choice
from pinfold.nodes.evaluate.spec import Evaluate
from pinfold.nodes.function.spec import Best
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives import objective_of
from pinfold.project.ids.differences import facts
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.sources import SET_KINDS
from pinfold.store.damage import record_faults
from pinfold.store.documents import digest
from pinfold.store.records import Record
from pinfold.store.runs import NodeFolder, is_artifact
from pinfold.store.scores import Evaluation

_METRICS = {
    "texts": ("loss", "loss_with_padding"),
    "tasks": ("accuracy", "accuracy_per_token", "loss"),
}
_SCORES = {
    "texts": ("loss", "bits_per_byte"),
    "pairs": (*_METRICS["tasks"], "margin"),
    "tasks": (*_METRICS["tasks"], "accuracy_per_character"),
    "answers": ("accuracy", "match", "parsed"),
}
"""Of an evaluation."""


def choose(
    best: Best, candidates: Mapping[str, tuple[NodeFolder, Record]], recipes: Mapping[str, str]
) -> Choice:
    """Pick the winner. Candidates with the same one of `recipes` differ only in their seeds."""
    records = {name: record for name, (_, record) in candidates.items()}
    finished = {name: record for name, record in records.items() if record["state"] == "done"}
    for name, record in finished.items():
        for fault in record_faults(candidates[name][0], record):
            raise InputError(f"{best.name} cannot trust the result of {name}. {fault}")
        if best.metric not in (final := record["final"]):
            choices = list_choices(best.metric, final) if final else "It has none."
            raise InputError(f"{best.name}: {name} has no metric {best.metric}. {choices}")
    check_comparable(best, {n: record for n, record in finished.items() if not is_artifact(record)})
    scored = {name: Evaluation.read(candidates[name][0]) for name in finished}
    _check_measures(
        best,
        {n: one.metrics.get(best.metric, {}).get("measure") for n, one in scored.items() if one},
    )
    reported = {name: record["final"][best.metric] for name, record in finished.items()}
    values = {name: value for name, value in reported.items() if value is not None}
    if not values:
        raise InputError(
            f"{best.name} has no winner: every candidate diverged, or has no finite {best.metric}."
        )
    seeds = _best_seeds(values, recipes, best.highest)
    winner = seeds[0]
    identity = digest([[one["id"] for one in records.values()], best.metric, best.highest])[:16]
    left_out = tuple(name for name in records if name not in values)
    mean = statistics.fmean(values[name] for name in seeds)
    return Choice(best, identity, winner, candidates[winner][0], left_out, tuple(seeds), mean)


def _best_seeds(
    values: Mapping[str, float], recipes: Mapping[str, str], highest: bool
) -> list[str]:
    """Return the candidates of the recipe with the best mean. Of equal means, the first wins.

    Its first seed is then the winner, since its luckiest would overstate the recipe.
    """
    groups: dict[str, list[str]] = {}
    # Where nothing but the seed was varied, the best seed is what is asked for.
    is_one_recipe = len(set(recipes.values())) == 1
    for name, recipe in recipes.items():
        groups.setdefault(name if is_one_recipe else recipe, []).append(name)

    def rank(names: list[str]) -> tuple[bool, float]:
        """A mean over the seeds that survived would flatter a recipe that diverges."""
        mean = statistics.fmean(values[name] for name in names if name in values)
        return any(name not in values for name in names), -mean if highest else mean

    finished = (names for names in groups.values() if not values.keys().isdisjoint(names))
    return [name for name in min(finished, key=rank) if name in values]


def check_metric(best: Best, candidate: object) -> None:
    """As far as a run's settings tell. The experiment's own code names its own metrics."""
    if isinstance(candidate, Evaluate):
        _check_score(best, candidate)
    if not isinstance(candidate, Run) or candidate.torch or candidate.loss:
        return
    known = objective_of(candidate).metrics()
    for split in candidate.data.sources:
        kind, _, name = split.partition(".")
        scopes = {f"eval/{kind}/{one}" for one in (name, name.partition("/")[0])}
        known += [f"{scope}/{one}" for scope in scopes for one in _METRICS.get(kind, ())]
    if best.metric not in known:
        choices = list_choices(best.metric, known)
        if best.metric.startswith(tuple(f"eval/{kind}/" for kind in SET_KINDS)):
            choices += " For an evaluation's metric, give best the evaluations."
        raise InputError(f"{best.name}: {candidate.label} will have no {best.metric}. {choices}")


def _check_score(best: Best, candidate: Evaluate) -> None:
    known = []
    for split, own in candidate.sets.items():
        kind, scope = split.partition(".")[0], f"eval/{split.replace('.', '/')}"
        if kind == "benchmarks" or getattr(own, "function", None):
            if best.metric.startswith(f"{scope}/"):
                return
            known.append(f"{scope}/...")
            continue
        scopes = {scope, "/".join(scope.split("/")[:3])} if kind == "tasks" else {scope}
        known += [f"{one}/{name}" for one in sorted(scopes) for name in _SCORES.get(kind, ())]
    if best.metric not in known:
        choices = list_choices(best.metric, known)
        raise InputError(f"{best.name}: {candidate.label} will have no {best.metric}. {choices}")


def check_same_sets(best: Best, plans: Mapping[str, ArtifactPlan]) -> None:
    """Of evaluations, as far as can be told before they have scored."""
    _check_measures(
        best,
        {
            name: [
                one["measure"]
                for split, one in plan.header["sets"].items()
                if best.metric.startswith(f"eval/{split.replace('.', '/')}/")
            ]
            for name, plan in plans.items()
            if "sets" in plan.header
        },
    )


def _check_measures(best: Best, measures: Mapping[str, object]) -> None:
    first = next(iter(measures), "")
    for name in (name for name in measures if measures[name] != measures[first]):
        raise InputError(
            f"{best.name} cannot compare {first} with {name} by {best.metric}: they differ in that "
            "set, or in the rows or tokens of it that were scored. Give them one set and one "
            "seq_len; for two tokenizers, take bits_per_byte or accuracy."
        )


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

"""Picking the winner of a `Best`, from its candidates' records."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pinfold.analysis.comparable import unlike
from pinfold.graph.kind import kind_of
from pinfold.graph.planning.plans import AnyPlan, Plan
from pinfold.nodes.evaluate.spec import SET_KINDS
from pinfold.nodes.select.spec import Best
from pinfold.project.ids.differences import facts, flat_settings
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.node import Node, split_reference
from pinfold.store.damage import record_faults
from pinfold.store.documents import digest
from pinfold.store.records import Record
from pinfold.store.runs import NodeFolder, is_artifact
from pinfold.store.scores import Evaluation


@dataclass(frozen=True, kw_only=True)
class Choice(Plan[Best]):
    """The plan of a `Best` whose candidates have all ended. Its folder is the winner's."""

    seeds: tuple[str, ...]
    """The candidates whose mean won, which differ only in their seeds. The first is the winner."""
    mean: float
    left_out: tuple[str, ...]

    @property
    def winner(self) -> str:
        return self.seeds[0]

    @property
    def passes_on(self) -> tuple[str, ...]:
        return (self.winner,)

    @property
    def outcome(self) -> str:
        end = "highest" if self.node.highest else "lowest"
        return f"{self.node.label} is {self.winner}, with the {end} {self.node.metric}."


def choose(
    best: Best, candidates: Mapping[str, tuple[NodeFolder, Record]], recipes: Mapping[str, str]
) -> Choice:
    """Pick the winner. Candidates with the same one of `recipes` differ only in their seeds."""
    records = {name: record for name, (_, record) in candidates.items()}
    finished = {name: record for name, record in records.items() if record["state"] == "done"}
    for name, record in finished.items():
        if fault := next(iter(record_faults(candidates[name][0], record)), None):
            raise InputError(f"{best.name} cannot trust the result of {name}. {fault}")
        if best.metric not in (final := record["final"]):
            choices = list_choices(best.metric, final) if final else "It has none."
            raise InputError(f"{best.name}: {name} has no metric {best.metric}. {choices}")
    check_comparable(best, {n: record for n, record in finished.items() if not is_artifact(record)})
    scored = {name: Evaluation.read(candidates[name][0]) for name in finished}
    _check_measures(
        best,
        {
            name: metric["measure"] if (metric := evaluation.metrics.get(best.metric)) else None
            for name, evaluation in scored.items()
            if evaluation
        },
    )
    reported = {name: record["final"][best.metric] for name, record in finished.items()}
    values = {name: value for name, value in reported.items() if value is not None}
    if not values:
        raise InputError(
            f"{best.name} has no winner: every candidate diverged, or has no finite {best.metric}."
        )
    seeds = _best_seeds(values, recipes, best.highest)
    winner = seeds[0]
    ids = [record["id"] for record in records.values()]
    identity = digest([ids, best.metric, best.highest])[:16]
    left_out = tuple(name for name in records if name not in values)
    mean = statistics.fmean(values[name] for name in seeds)
    folder = candidates[winner][0]
    return Choice(
        node=best, id=identity, folder=folder, left_out=left_out, seeds=tuple(seeds), mean=mean
    )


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
        """Rank last a recipe that diverged, since its surviving seeds would flatter it."""
        mean = statistics.fmean(values[name] for name in names if name in values)
        return any(name not in values for name in names), -mean if highest else mean

    finished = (names for names in groups.values() if not values.keys().isdisjoint(names))
    return [name for name in min(finished, key=rank) if name in values]


def check_metric(best: Best, candidate: Node) -> None:
    """Refuse a metric that a candidate will not have, as far as its settings tell."""
    expected = kind_of(candidate).expected_metrics(candidate)
    if expected is None or best.metric in expected:
        return
    if any(name.endswith("/...") and best.metric.startswith(name[:-3]) for name in expected):
        return
    choices = list_choices(best.metric, expected)
    if candidate.trains and best.metric.startswith(tuple(f"eval/{kind}/" for kind in SET_KINDS)):
        choices += " For an evaluation's metric, give best the evaluations."
    raise InputError(f"{best.name}: {candidate.label} will have no {best.metric}. {choices}")


def check_same_sets(best: Best, plans: Mapping[str, AnyPlan]) -> None:
    """Refuse evaluations whose sets differ, as far as can be told before they have scored."""
    _check_measures(
        best,
        {
            name: [
                planned["measure"]
                for split, planned in plan.header["sets"].items()
                if best.metric.startswith(f"eval/{split.replace('.', '/')}/")
            ]
            for name, plan in plans.items()
            if "sets" in plan.header
        },
    )


def _check_measures(best: Best, measures: Mapping[str, object]) -> None:
    first = next(iter(measures), "")
    for name in measures:
        if measures[name] == measures[first]:
            continue
        raise InputError(
            f"{best.name} cannot compare {first} with {name} by {best.metric}: they differ in that "
            "set, or in the rows or tokens of it that were scored. Give them one set and one "
            "seq_len; for two tokenizers, take bits_per_byte or accuracy."
        )


def check_comparable(best: Best, runs: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse runs that are not scored alike on the metric. Each has a `spec` and `inputs`."""
    run_facts = {name: facts(run) for name, run in runs.items()}
    first = next(iter(run_facts), "")
    for name in run_facts:
        if apart := unlike(run_facts[first], run_facts[name], best.metric):
            raise InputError(
                f"{best.name} cannot compare {first} with {name} by {best.metric}: they differ in "
                f"{' and '.join(apart)}. Give it runs that are scored alike."
            )


def recipe_of(name: str, nodes: Mapping[str, Node]) -> str:
    """Return a key that nodes share if they, and all that they read, differ only in seeds."""
    keys: dict[str, str] = {}

    def key(name: str) -> str:
        if not (node := nodes.get(name)) or not node.has_job:
            return name
        if name not in keys:
            settings = {p: v for p, v in flat_settings(node).items() if p.split(".")[-1] != "seed"}
            made = {setting: split_reference(path) for setting, path in node.references.items()}
            paths = node.locations | {s: f"{key(n)}/{part}" for s, (n, part) in made.items()}
            declared = [[section.env, section.tools] for section in node.declarations.values()]
            changed = node.derived and node.derived.changed
            # These reach an id through the node's inputs.
            others = [
                node.to_dict().get(setting) for setting in ("step", "execution", "environment")
            ]
            keys[name] = digest([settings, paths, declared, changed, others])
        return keys[name]

    return key(name)

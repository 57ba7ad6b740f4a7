"""Picking the winner of a `Best`, from its candidates' records."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from pinfold.graph.planning.plans import Plan
from pinfold.nodes.select.measuring import checked_values
from pinfold.nodes.select.spec import Best
from pinfold.project.ids.differences import flat_settings
from pinfold.spec.errors import InputError
from pinfold.spec.node import Node, split_reference
from pinfold.store.documents import digest
from pinfold.store.records import Record
from pinfold.store.runs import NodeFolder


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
    values = checked_values(best, candidates)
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

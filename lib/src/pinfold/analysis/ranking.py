"""Finished runs from best to worst, with those that differ only in their seeds taken together.

Runs are ranked only against those whose metrics mean the same.
"""

import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypedDict, cast

from pinfold.analysis.comparable import (
    comparable_groups,
    unlike,
    usual_metrics,
    whatever_the_loss,
)
from pinfold.analysis.summary import NodeSummary
from pinfold.analysis.tables import table
from pinfold.nodes.train.spec.run import Run
from pinfold.project.ids.differences import Facts, shown
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Range

_DERIVED = (
    "train.steps",
    "schedule.restarts",
    "schedule.warmup_tokens",
    "divergence.patience",
    "model.head_size",
    "model.kv_heads",
    *(f"{objective.section}.lora.alpha" for objective in Run.objective_classes()),
    "lora.alpha",
)
"""Settings that planning may work out from others, and that so move with them."""


class RunWithFacts(NodeSummary):
    """A run to rank."""

    facts: Facts


class OverSeeds(TypedDict):
    mean: float
    std: float | None
    """The standard deviation between seeds, or None for a single seed."""


class RangeEnd(TypedDict):
    """A swept setting whose best value is at an end of the range that was tried."""

    setting: str
    value: float
    end: Literal["highest", "lowest"]


class SeedGroup(TypedDict):
    """Runs that differ only in their seeds. It also has an `OverSeeds` under each metric's name."""

    name: str
    ids: list[str]
    diverged: int
    """How many further seeds diverged."""


class RankedRecipe(SeedGroup):
    group: int
    """The number of its group. Only recipes of one group can be compared."""
    unlike_other_groups: list[str]
    rank: int
    at_edge: list[RangeEnd]


def ranking(
    runs: Sequence[RunWithFacts], by: Mapping[str, bool] | None = None
) -> list[RankedRecipe]:
    """Return the runs group by group, each group from its best.

    By default they rank by loss. An objective with a headline metric ranks by that first, and its
    runs are then one group even where their losses cannot be compared.
    """

    def facts_of(run: RunWithFacts) -> Facts:
        return run["facts"] if by else whatever_the_loss(run["facts"])

    def metrics_of(run: RunWithFacts) -> Mapping[str, bool]:
        return by or usual_metrics(run["facts"])

    by_main_metric: dict[str, list[RunWithFacts]] = {}
    for run in (run for run in runs if by or not run["rung"]):
        by_main_metric.setdefault([*metrics_of(run)][-1], []).append(run)
    groups = [
        group
        for main, candidates in by_main_metric.items()
        for group in comparable_groups(candidates, facts_of, main)
        if any(_has_a_result(run, main) for run in group)
    ]
    ranked = []
    for number, group in enumerate(groups, 1):
        *_, main = metrics = metrics_of(group[0])
        apart = {why: 1 for g in groups for why in unlike(facts_of(group[0]), facts_of(g[0]), main)}
        recipes = _sorted(group, metrics)
        for place, recipe in enumerate(recipes, 1):
            run = next(run for run in group if run["id"] == recipe["ids"][0])
            is_tied = any(
                _means(other, metrics) == _means(recipe, metrics) for other in recipes[1:2]
            )
            edges = list(_edges(run, group, main)) if place == 1 and not is_tied else []
            ranked.append(
                RankedRecipe(
                    **recipe,
                    group=number,
                    unlike_other_groups=list(apart),
                    rank=place,
                    at_edge=edges,
                )
            )
    return ranked


def ranking_text(ranked: Sequence[RankedRecipe]) -> str:
    groups: dict[int, list[RankedRecipe]] = {}
    for recipe in ranked:
        groups.setdefault(recipe["group"], []).append(recipe)
    parts = [text for group in groups.values() if (text := _group_text(group, len(groups) > 1))]
    if len(groups) > 1:
        apart = {why: 1 for recipe in ranked for why in recipe["unlike_other_groups"]}
        parts.append(f"Runs are not ranked against those that differ in {' or '.join(apart)}.")
    return "\n\n".join(parts)


def _group_text(ranked: Sequence[RankedRecipe], is_one_of_several: bool) -> str:
    best, has_spread = ranked[0], any(_seeds_text(recipe) != "1" for recipe in ranked)
    metrics = list(_metrics_of(best))
    is_by_loss = metrics == ["eval/loss"]
    if len(ranked) == 1 and not has_spread and (is_one_of_several or is_by_loss):
        return ""
    if has_spread or not is_by_loss:
        rows = [
            {"rank": str(recipe["rank"]), "name": recipe["name"], "seeds": _seeds_text(recipe)}
            | {
                name: _shown(value)
                for name, value in _metrics_of(recipe).items()
                if name in metrics
            }
            for recipe in ranked
        ]
        text = table(rows) + (
            "\nMeans over seeds, ± the standard deviation between seeds." if has_spread else ""
        )
    else:
        among = (
            f" of {', '.join(sorted(recipe['name'] for recipe in ranked))}"
            if is_one_of_several
            else ""
        )
        loss = _metrics_of(best)["eval/loss"]["mean"]
        text = f"Best{among}: {best['name']}, with eval/loss {loss:.4f}."
    return text + "".join(
        f"\nThe best {edge['setting']}, {shown(edge['value'])}, is the {edge['end']} that was "
        "tried: it is at the end of the swept range, and a better one may lie beyond."
        for edge in best["at_edge"]
    )


def _seeds_text(recipe: SeedGroup) -> str:
    diverged = f", and {recipe['diverged']} diverged" if recipe["diverged"] else ""
    return f"{len(recipe['ids'])}{diverged}"


def _has_a_result(run: RunWithFacts, metric: str) -> bool:
    return run["state"] == "done" and run["final"].get(metric) is not None


def _sorted(group: Sequence[RunWithFacts], metrics: Mapping[str, bool]) -> list[SeedGroup]:
    recipes: dict[str | None, dict[str, RunWithFacts]] = {}
    for run in (run for run in group if _has_a_result(run, list(metrics)[-1])):
        recipes.setdefault(run["recipe"], {}).setdefault(run["id"], run)
    diverged = {run["id"]: run["recipe"] for run in group if run["state"] == "diverged"}
    summaries = (
        _over_seeds(list(seeds.values()), metrics, [*diverged.values()].count(recipe))
        for recipe, seeds in recipes.items()
    )
    # A mean over the seeds that survived would flatter a recipe that diverges.
    return sorted(
        summaries, key=lambda summary: (summary["diverged"] > 0, _means(summary, metrics))
    )


def _means(recipe: SeedGroup, metrics: Mapping[str, bool]) -> list[float]:
    """Return the recipe's mean of each metric, signed so that the lowest is the best."""
    known = _metrics_of(recipe)
    means = {name: known[name]["mean"] if name in known else 0 for name in metrics}
    return [-means[name] if is_high_good else means[name] for name, is_high_good in metrics.items()]


def _edges(best: RunWithFacts, group: Sequence[RunWithFacts], metric: str) -> Iterator[RangeEnd]:
    """Yield each swept setting whose best value is at an end of the range that was tried.

    Only runs that are otherwise like the best count, including diverged and unfinished ones.
    """
    best_settings = best["facts"]["settings"]
    tried: dict[str, list[float | None]] = {}
    swept: set[str] = set()
    for run in group:
        if _start(run) != _start(best):  # Another stage of a pipeline is no part of its sweep.
            continue
        settings = run["facts"]["settings"]
        moved = [
            p
            for p in best_settings | settings
            if best_settings.get(p) != settings.get(p) and not p.endswith("seed")
        ]
        path, *others = [path for path in moved if not path.startswith(_DERIVED)] or moved or [""]
        is_number = type(best_settings.get(path)) in (int, float)
        if is_number and not others and type(settings.get(path)) in (int, float, type(None)):
            tried.setdefault(path, []).append(settings.get(path))
            swept |= {path} if _has_a_result(run, metric) or run["state"] == "diverged" else set()
    for path in (path for path in tried if path in swept):
        values = [value for value in tried[path] if value is not None] or [best_settings[path]]
        value = best_settings[path]
        # A run without the setting, such as one with no clipping, may lie beyond either end.
        if None in tried[path] or min(values) <= value <= max(values):
            continue
        edge = RangeEnd(
            setting=path, value=value, end="highest" if value > max(values) else "lowest"
        )
        if _can_go_beyond(path, value, edge["end"]):
            yield edge


def _can_go_beyond(path: str, value: float, end: str) -> bool:
    try:
        bounds = Run.type_at(path).bounds
    except InputError:  # A setting of another harness.
        bounds = Range()
    return value != bounds.at_most if end == "highest" else value not in (0, bounds.at_least)


def _start(run: RunWithFacts) -> list[str | None]:
    return [run["facts"]["data"].get(name) for name in ("init", "weights", "train")]


def _over_seeds(runs: Sequence[RunWithFacts], metrics: Iterable[str], diverged: int) -> SeedGroup:
    name = re.sub(r"-seed\d+\b", "", runs[0]["name"]) if len(runs) > 1 else runs[0]["name"]
    means = {}
    for metric in filter(runs[0]["final"].__contains__, metrics):
        values = [run["final"][metric] for run in runs]
        spread = statistics.stdev(values) if len(values) > 1 else None
        means[metric] = OverSeeds(mean=statistics.fmean(values), std=spread)
    ids = [run["id"] for run in runs]
    return cast(SeedGroup, {"name": name, "ids": ids, **means, "diverged": diverged})


def _metrics_of(recipe: SeedGroup) -> dict[str, OverSeeds]:
    return {
        name: cast(OverSeeds, value) for name, value in recipe.items() if isinstance(value, dict)
    }


def _shown(metric: OverSeeds) -> str:
    return f"{metric['mean']:.4f}" + ("" if metric["std"] is None else f" ± {metric['std']:.4f}")

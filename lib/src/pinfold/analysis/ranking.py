"""Finished runs from best to worst, with those that differ only in their seeds taken together.

Runs are ranked only against those whose metrics mean the same. Each run here has its `facts`.
"""

import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

from pinfold.analysis.comparable import (
    Facts,
    comparable_groups,
    headline_metrics,
    unlike,
    whatever_the_loss,
)
from pinfold.analysis.tables import table
from pinfold.nodes.train.spec.run import Run
from pinfold.project.ids.differences import shown
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Range
from pinfold.store.documents import Document

_METRICS = dict.fromkeys(headline_metrics(), True) | {"eval/loss": False}
"""Whether the highest value of each is the best."""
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


def ranking(runs: Sequence[Document], by: Mapping[str, bool] | None = None) -> list[Document]:
    """Return the runs group by group, each group from its best.

    By default they rank by loss. An objective with a headline metric ranks by that first, and its
    runs are then one group even where their losses cannot be compared.
    """
    metrics, ranked = by or _METRICS, []
    *_, main = metrics
    candidates = (run for run in runs if by or not run["rung"])

    def facts_of(run: Document) -> Facts:
        return cast(Facts, run["facts"] if by else whatever_the_loss(run["facts"]))

    groups = comparable_groups(candidates, facts_of, main)
    groups = [group for group in groups if any(_has_a_result(run, main) for run in group)]
    for number, group in enumerate(groups, 1):
        apart = {why: 1 for g in groups for why in unlike(facts_of(group[0]), facts_of(g[0]), main)}
        shared = {"group": number, "unlike_other_groups": list(apart)}
        recipes = _sorted(group, metrics)
        for place, one in enumerate(recipes, 1):
            run = next(run for run in group if run["id"] == one["ids"][0])
            is_tied = any(_means(other, metrics) == _means(one, metrics) for other in recipes[1:2])
            edges = list(_edges(run, group, main)) if place == 1 and not is_tied else []
            ranked.append(one | shared | {"rank": place, "at_edge": edges})
    return ranked


def ranking_text(ranked: Sequence[Document]) -> str:
    groups: dict[int, list[Document]] = {}
    for one in ranked:
        groups.setdefault(one["group"], []).append(one)
    parts = [text for group in groups.values() if (text := _group_text(group, len(groups) > 1))]
    if len(groups) > 1:
        apart = {why: 1 for one in ranked for why in one["unlike_other_groups"]}
        parts.append(f"Runs are not ranked against those that differ in {' or '.join(apart)}.")
    return "\n\n".join(parts)


def _group_text(ranked: Sequence[Document], is_one_of_several: bool) -> str:
    best, has_spread = ranked[0], any(_seeds_text(one) != "1" for one in ranked)
    metrics = [name for name, value in best.items() if isinstance(value, dict)]
    is_by_loss = metrics == ["eval/loss"]
    if len(ranked) == 1 and not has_spread and (is_one_of_several or is_by_loss):
        return ""
    if has_spread or not is_by_loss:
        rows = [
            {"rank": str(one["rank"]), "name": one["name"], "seeds": _seeds_text(one)}
            | {name: _shown(one[name]) for name in metrics if name in one}
            for one in ranked
        ]
        text = table(rows) + (
            "\nMeans over seeds, ± the standard deviation between seeds." if has_spread else ""
        )
    else:
        among = (
            f" of {', '.join(sorted(one['name'] for one in ranked))}" if is_one_of_several else ""
        )
        text = f"Best{among}: {best['name']}, with eval/loss {best['eval/loss']['mean']:.4f}."
    return text + "".join(
        f"\nThe best {edge['setting']}, {shown(edge['value'])}, is the {edge['end']} that was "
        "tried: it is at the end of the swept range, and a better one may lie beyond."
        for edge in best["at_edge"]
    )


def _seeds_text(recipe: Document) -> str:
    diverged = f", and {recipe['diverged']} diverged" if recipe["diverged"] else ""
    return f"{len(recipe['ids'])}{diverged}"


def _has_a_result(run: Document, metric: str) -> bool:
    return run["state"] == "done" and run["final"].get(metric) is not None


def _sorted(group: Sequence[Document], metrics: Mapping[str, bool]) -> list[Document]:
    recipes: dict[str, dict[str, Document]] = {}
    for run in (run for run in group if _has_a_result(run, list(metrics)[-1])):
        recipes.setdefault(run["recipe"], {}).setdefault(run["id"], run)
    diverged = {run["id"]: run["recipe"] for run in group if run["state"] == "diverged"}
    found = (
        _over_seeds(list(seeds.values()), metrics)
        | {"diverged": [*diverged.values()].count(recipe)}
        for recipe, seeds in recipes.items()
    )
    # A mean over the seeds that survived would flatter a recipe that diverges.
    return sorted(found, key=lambda one: (one["diverged"] > 0, _means(one, metrics)))


def _means(recipe: Document, metrics: Mapping[str, bool]) -> list[float]:
    """Return the recipe's mean of each metric, signed so that the lowest is the best."""
    means = {name: recipe.get(name, {"mean": 0})["mean"] for name in metrics}
    return [-means[name] if is_high_good else means[name] for name, is_high_good in metrics.items()]


def _edges(best: Document, group: Sequence[Document], metric: str) -> Iterator[Document]:
    """Yield the swept numbers in which no run went further, with all else as in the best.

    A run that diverged or has yet to finish has been tried too.
    """
    ours = best["facts"]["settings"]
    tried: dict[str, list[float | None]] = {}
    swept: set[str] = set()
    for run in group:
        if _start(run) != _start(best):  # Another stage of a pipeline is no part of its sweep.
            continue
        theirs = run["facts"]["settings"]
        moved = [
            p for p in ours | theirs if ours.get(p) != theirs.get(p) and not p.endswith("seed")
        ]
        path, *others = [path for path in moved if not path.startswith(_DERIVED)] or moved or [""]
        is_number = type(ours.get(path)) in (int, float)
        if is_number and not others and type(theirs.get(path)) in (int, float, type(None)):
            tried.setdefault(path, []).append(theirs.get(path))
            swept |= {path} if _has_a_result(run, metric) or run["state"] == "diverged" else set()
    for path in (path for path in tried if path in swept):
        values = [value for value in tried[path] if value is not None] or [ours[path]]
        end = (
            "highest" if ours[path] > max(values) else "lowest" if ours[path] < min(values) else ""
        )
        # A run without the setting, such as one with no clipping, may lie beyond either end.
        if end and None not in tried[path] and _can_go_beyond(path, ours[path], end):
            yield {"setting": path, "value": ours[path], "end": end}


def _can_go_beyond(path: str, value: float, end: str) -> bool:
    try:
        bounds = Run.type_at(path).bounds
    except InputError:  # A setting of another harness.
        bounds = Range()
    return value != bounds.at_most if end == "highest" else value not in (0, bounds.at_least)


def _start(run: Document) -> list[str | None]:
    return [run["facts"]["data"].get(name) for name in ("init", "weights", "train")]


def _over_seeds(runs: Sequence[Document], metrics: Iterable[str]) -> Document:
    name = re.sub(r"-seed\d+\b", "", runs[0]["name"]) if len(runs) > 1 else runs[0]["name"]
    found: Document = {"name": name, "ids": [run["id"] for run in runs]}
    for metric in (name for name in metrics if name in runs[0]["final"]):
        values = [run["final"][metric] for run in runs]
        spread = statistics.stdev(values) if len(values) > 1 else None
        found[metric] = {"mean": statistics.fmean(values), "std": spread}
    return found


def _shown(metric: Document) -> str:
    return f"{metric['mean']:.4f}" + ("" if metric["std"] is None else f" ± {metric['std']:.4f}")

"""Finished runs from best to worst, with those that differ only in their seeds taken together.

Runs are ranked only against those whose metrics mean the same. Each run here has its `facts`.
"""

import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pinfold.analysis.comparable import comparable_groups, unlike
from pinfold.analysis.tables import table
from pinfold.project.differences import shown
from pinfold.store.documents import Document

_METRICS = {"eval/dpo_accuracy": True, "eval/loss": False}
"""Whether the highest value of each is the best."""
_DERIVED = (
    "train.steps",
    "schedule.",
    "model.head_size",
    "model.kv_heads",
    "dpo.lora.alpha",
    "sft.lora.alpha",
    "lora.alpha",
)
"""Settings that planning may work out from others, and that so move with them."""


def ranking(runs: Sequence[Document], by: Mapping[str, bool] | None = None) -> list[Document]:
    """Group by group, and each from its best. By default that is by loss, but DPO ranks by
    accuracy first, as published: its losses at two betas cannot be compared."""
    metrics, ranked = by or _METRICS, []
    *_, main = metrics
    candidates = (run for run in runs if by or not run["rung"])
    groups = comparable_groups(candidates, lambda run: run["facts"], main)
    groups = [group for group in groups if any(_has_a_result(run, main) for run in group)]
    for number, group in enumerate(groups, 1):
        apart = {why: 1 for g in groups for why in unlike(group[0]["facts"], g[0]["facts"], main)}
        shared = {"group": number, "unlike_other_groups": list(apart)}
        for place, one in enumerate(_sorted(group, metrics), 1):
            run = next(run for run in group if run["id"] == one["ids"][0])
            edges = list(_edges(run, group, main)) if place == 1 else []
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
    best, has_spread = ranked[0], any(len(one["ids"]) > 1 for one in ranked)
    metrics = [name for name, value in best.items() if isinstance(value, dict)]
    is_by_loss = metrics == ["eval/loss"]
    if len(ranked) == 1 and not has_spread and (is_one_of_several or is_by_loss):
        return ""
    if has_spread or not is_by_loss:
        rows = [
            {"rank": str(one["rank"]), "name": one["name"], "seeds": str(len(one["ids"]))}
            | {name: _shown(one[name]) for name in metrics if name in one}
            for one in ranked
        ]
        text = table(rows) + (
            "\nMeans over seeds, ± their standard deviation." if has_spread else ""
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


def _has_a_result(run: Document, metric: str) -> bool:
    return run["state"] == "done" and run["final"].get(metric) is not None


def _sorted(group: Sequence[Document], metrics: Mapping[str, bool]) -> list[Document]:
    recipes: dict[str, dict[str, Document]] = {}
    for run in (run for run in group if _has_a_result(run, list(metrics)[-1])):
        recipes.setdefault(run["recipe"], {}).setdefault(run["id"], run)
    signs = {name: -1 if highest else 1 for name, highest in metrics.items()}
    return sorted(
        (_over_seeds(list(seeds.values()), metrics) for seeds in recipes.values()),
        key=lambda one: [sign * one.get(name, {"mean": 0})["mean"] for name, sign in signs.items()],
    )


def _edges(best: Document, group: Sequence[Document], metric: str) -> Iterator[Document]:
    """The swept numbers in which no run went further. One that diverged has been tried too."""
    ours = best["facts"]["settings"]
    tried: dict[str, list[float]] = {}
    for run in (run for run in group if _has_a_result(run, metric) or run["state"] == "diverged"):
        if _start(run) != _start(best):  # Another stage of a pipeline is no part of its sweep.
            continue
        theirs = run["facts"]["settings"]
        moved = [p for p in ours if ours[p] != theirs.get(p) and not p.endswith(".seed")]
        moved = [path for path in moved if not path.startswith(_DERIVED)] or moved
        for path in moved:
            if all(type(one) in (int, float) for one in (ours[path], theirs.get(path))):
                tried.setdefault(path, []).append(theirs[path])
    for path, others in tried.items():
        if ours[path] > max(others) or 0 < ours[path] < min(others):
            end = "highest" if ours[path] > max(others) else "lowest"
            yield {"setting": path, "value": ours[path], "end": end}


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

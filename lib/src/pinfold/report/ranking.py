"""Finished runs from best to worst, with those that differ only in their seeds taken together."""

import re
import statistics
from collections.abc import Sequence

from pinfold.report.tables import table
from pinfold.store.documents import Document

_METRICS = ("eval/dpo_accuracy", "eval/loss")


def ranking(runs: Sequence[Document]) -> list[Document]:
    """DPO ranks by accuracy first, as published: its losses at two betas cannot be compared."""
    recipes: dict[str, dict[str, Document]] = {}
    for run in runs:
        if run["state"] == "done" and run["final"].get("eval/loss") is not None and not run["rung"]:
            recipes.setdefault(run["recipe"], {}).setdefault(run["id"], run)
    ranked = [_over_seeds(list(seeds.values())) for seeds in recipes.values()]
    return sorted(
        ranked,
        key=lambda one: (-one.get(_METRICS[0], {"mean": 0})["mean"], one["eval/loss"]["mean"]),
    )


def ranking_text(ranked: Sequence[Document]) -> str:
    if not any(len(one["ids"]) > 1 or _METRICS[0] in one for one in ranked):
        best = ranked[0] if len(ranked) > 1 else None
        return (
            f"Best: {best['name']}, with eval/loss {best['eval/loss']['mean']:.4f}." if best else ""
        )
    rows = [
        {"rank": str(place), "name": one["name"], "seeds": str(len(one["ids"]))}
        | {name: _shown(one[name]) for name in _METRICS if name in one}
        for place, one in enumerate(ranked, 1)
    ]
    has_spread = any(len(one["ids"]) > 1 for one in ranked)
    return table(rows) + "\nMeans over seeds, ± their standard deviation." * has_spread


def _over_seeds(runs: Sequence[Document]) -> Document:
    name = re.sub(r"-seed\d+\b", "", runs[0]["name"]) if len(runs) > 1 else runs[0]["name"]
    found: Document = {"name": name, "ids": [run["id"] for run in runs]}
    for metric in (name for name in _METRICS if name in runs[0]["final"]):
        values = [run["final"][metric] for run in runs]
        spread = statistics.stdev(values) if len(values) > 1 else None
        found[metric] = {"mean": statistics.fmean(values), "std": spread}
    return found


def _shown(metric: Document) -> str:
    return f"{metric['mean']:.4f}" + ("" if metric["std"] is None else f" ± {metric['std']:.4f}")

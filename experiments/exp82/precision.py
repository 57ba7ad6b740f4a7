"""The metric: how many of a chain's top-scored pairs are true contacts, by range of separation."""

import json
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from chains import Chain, Pair

RANGES = {"all": (6, math.inf), "short": (6, 11), "medium": (12, 23), "long": (24, math.inf)}
Scores = Mapping[Pair, float]
"""A pair that is left out scores 0."""


def measure(length: int, contacts: set[Pair], scores: Scores) -> dict[str, float]:
    """By `RANGE/METRIC`. One that is undefined for this chain is left out."""
    found: dict[str, float] = {}
    for name, (least, most) in RANGES.items():
        pairs = [(i, j) for i in range(length) for j in range(i + least, length) if j - i <= most]
        values = np.array([scores.get(pair, 0) for pair in pairs], float)
        is_true = np.array([pair in contacts for pair in pairs], bool)
        ranked = is_true[np.argsort(-values, kind="stable")]
        tops = {"r_precision": is_true.sum(), "l_precision": length}
        tops |= {"l2_precision": length // 2, "l5_precision": length // 5}
        found |= {f"{name}/{m}": ranked[:k].mean() for m, k in tops.items() if ranked[:k].size}
        if 0 < is_true.sum() < len(pairs):
            # The share of false pairs that a true one beats, where a tie counts half.
            false, true = np.sort(values[~is_true]), values[is_true]
            beaten = false.searchsorted(true, "left") + false.searchsorted(true, "right")
            found[f"{name}/auc"] = beaten.mean() / 2 / len(false)
    return {name: float(value) for name, value in found.items()}


def report(
    out: Path, chains: Sequence[Chain], score: Callable[[Chain], Scores]
) -> dict[str, float]:
    """Means over chains, with their standard errors. `chains.jsonl` keeps each chain's own."""
    rows = [measure(len(chain.residues), chain.contacts, score(chain)) for chain in chains]
    lines = (json.dumps({"entry": c.entry} | row) for c, row in zip(chains, rows, strict=True))
    (out / "chains.jsonl").write_text("".join(f"{line}\n" for line in lines))
    metrics: dict[str, float] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if name in row]
        metrics[f"eval/{name}"] = statistics.fmean(values)
        if len(values) > 1:
            metrics[f"eval/{name}_stderr"] = statistics.stdev(values) / len(values) ** 0.5
    return metrics | {"eval/count": len(rows)}

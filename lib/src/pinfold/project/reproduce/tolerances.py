"""How far rounding alone may move each metric. docs/reproducing.md has the measurements."""

import math

from pinfold.store.records import Row

TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-3, "float8": 5e-2}
"""The relative tolerance of a loss, by precision. Other metrics' tolerances derive from it."""
_SET_BY_SETTINGS = ("tokens", "train/lr", "train/skipped")
_LEAST_SIZES = {
    "_margin_": 10,
    "_reward": 1,
    "_error": 1e-3,
    "/reward": 1,
    "_gap": 100,
    "/kl": 1,
    "_kl": 1,
}
"""The smallest denominator of a relative error, for metrics that can be near zero.

These metrics subtract large sums, or measure rounding.
"""


def of_weights(tolerance: float) -> float:
    return min(10 * tolerance, max(0.01, 2 * tolerance))


def scaled_error(metric: str, before: Row, after: Row, tolerance: float) -> float:
    """Return a metric's difference between two rows, scaled so that a loss's tolerance applies."""
    then, now = before.get(metric), after.get(metric)
    if not (tolerance and isinstance(then, int | float) and isinstance(now, int | float)):
        return math.inf
    if metric.endswith("near_ties"):  # It only says how far the accuracy may move.
        return 0.0
    if "accuracy" in metric:
        # Rounding flips only near ties. Where those were not counted, assume a few rows.
        ties = [row.get(metric.replace("accuracy", "near_ties")) for row in (before, after)]
        counted = [share for share in ties if share is not None]
        allowed = max(counted) + 1e-9 if counted else min(0.1, 100 * tolerance)
        return tolerance * abs(then - now) / allowed
    if metric == "train/loss" and "train/sampler_gap" in before:
        # The loss of RL is often zero but for rounding.
        return abs(then - now) / max(abs(then), abs(now), 1)
    allowed = tolerance
    if metric in _SET_BY_SETTINGS:
        allowed = min(tolerance, 1e-6)
    elif metric == "train/grad_norm":
        allowed = min(100 * tolerance, max(0.05, 10 * tolerance))
    elif tolerance >= TOLERANCES["bfloat16"] and any(name.endswith("_reward") for name in before):
        allowed = 5 * tolerance  # Each is a difference of sums over whole replies.
    return tolerance * relative_error(metric, then, now) / allowed


def relative_error(metric: str, before: object, after: object) -> float:
    if isinstance(before, int | float) and isinstance(after, int | float):
        floor = next((size for part, size in _LEAST_SIZES.items() if part in metric), 0)
        return abs(before - after) / max(abs(before), abs(after), floor)
    return math.inf

"""How far rounding alone may move each metric. docs/reproducing.md has the measurements."""

import math
import re
from collections.abc import Collection

from pinfold.store.records import Row

TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-3, "float8": 5e-2}
"""The relative tolerance of a loss, by precision. Other metrics' tolerances derive from it."""
_SET_BY_SETTINGS = ("tokens", "train/lr", "train/skipped")
LEAST_MARGIN = 10
"""The smallest denominator of a margin's relative error. A margin subtracts two large sums."""
_LEAST_SIZES: dict[str, dict[str, float]] = {
    "": {r".*_error.*": 1e-3},
    "dpo": {r"\w+/dpo_margin_(policy|ref)": LEAST_MARGIN, r"\w+/dpo_(chosen|rejected)_reward": 1},
    "rl": {r"train/loss|\w+/(\w+_)?reward|\w+/(teacher_)?kl": 1, r"train/sampler_gap": 100},
}
"""The smallest denominators of relative errors, by a run's section and a pattern of whole names.

These metrics can be near zero, since they subtract large sums or measure rounding. Only the first
entry applies to every run, so that a metric of the experiment is not loosened by its name.
"""


def of_weights(tolerance: float) -> float:
    return min(10 * tolerance, max(0.01, 2 * tolerance))


def scaled_error(
    metric: str, before: Row, after: Row, tolerance: float, sections: Collection[str]
) -> float:
    """Return a metric's difference between two rows, scaled so that a loss's tolerance applies.

    `sections` names the sections that the run's settings have, such as `dpo`.
    """
    then, now = before.get(metric), after.get(metric)
    if not (tolerance and isinstance(then, int | float) and isinstance(now, int | float)):
        return math.inf
    if "dpo" in sections and metric.endswith("/dpo_near_ties"):
        return 0.0  # It only says how far the accuracy may move.
    if "accuracy" in metric:
        # Rounding flips only near ties. Where those were not counted, assume a few rows.
        ties = [row.get(metric.replace("accuracy", "near_ties")) for row in (before, after)]
        counted = [share for share in ties if share is not None]
        allowed = max(counted) + 1e-9 if counted else min(0.1, 100 * tolerance)
        return tolerance * abs(then - now) / allowed
    allowed = tolerance
    if metric in _SET_BY_SETTINGS:
        allowed = min(tolerance, 1e-6)
    elif metric == "train/grad_norm":
        allowed = min(100 * tolerance, max(0.05, 10 * tolerance))
    elif tolerance >= TOLERANCES["bfloat16"] and "dpo" in sections:
        allowed = 5 * tolerance  # Each is a difference of sums over whole replies.
    least_sizes = [
        size
        for section in ("", *sections)
        for pattern, size in _LEAST_SIZES.get(section, {}).items()
        if re.fullmatch(pattern, metric)
    ]
    return tolerance * relative_error(then, now, max(least_sizes, default=0)) / allowed


def relative_error(before: object, after: object, least_size: float) -> float:
    if isinstance(before, int | float) and isinstance(after, int | float):
        return abs(before - after) / max(abs(before), abs(after), least_size)
    return math.inf

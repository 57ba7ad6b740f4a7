"""A mean over rows with its standard error, and the difference of two on the same rows.

A row may have a weight, such as its tokens. It still counts as one observation, since a document's
tokens are not independent, and the error is then that of a ratio, by the delta method.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_LEAST_FOR_AN_INTERVAL = 4


class Estimate(NamedTuple):
    value: float
    stderr: float | None
    """The standard error, or None for a single row."""
    count: int  # type: ignore[assignment]

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval by Student's t. Fisher's series for t is within 1% from four rows on."""
        if self.stderr is None or self.count < _LEAST_FOR_AN_INTERVAL:
            return None
        z, df = statistics.NormalDist().inv_cdf(0.975), self.count - 1
        t = z + (z**3 + z) / (4 * df) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * df**2)
        t += (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * df**3)
        return self.value - t * self.stderr, self.value + t * self.stderr


Weighted = Sequence[tuple[float, float]]
"""Each row's value and weight."""


def mean(rows: Weighted) -> Estimate:
    return _estimate(*_mean_and_shares(rows))


def difference(ours: Weighted, theirs: Weighted) -> Estimate:
    (a, first), (b, second) = _mean_and_shares(ours), _mean_and_shares(theirs)
    return _estimate(a - b, [x - y for x, y in zip(first, second, strict=True)])


def share_interval(share: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a mean of values from 0 to 1.

    Unlike Student's, it stays in that range, and has a width even if every row is right.
    """
    weight = statistics.NormalDist().inv_cdf(0.975) ** 2 / count
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = ((share + weight / 2 + sign * reach) / (1 + weight) for sign in (-1, 1))
    return max(0.0, low), min(1.0, high)


def _mean_and_shares(rows: Weighted) -> tuple[float, list[float]]:
    """Return the weighted mean, and each row's share of the mean's error."""
    total = math.fsum(weight for _, weight in rows)
    value = math.fsum(x * weight for x, weight in rows) / total
    return value, [(x - value) * weight / total for x, weight in rows]


def _estimate(value: float, shares: Sequence[float]) -> Estimate:
    count = len(shares)
    error = math.hypot(*shares) * math.sqrt(count / (count - 1)) if count > 1 else None
    return Estimate(value, error, count)

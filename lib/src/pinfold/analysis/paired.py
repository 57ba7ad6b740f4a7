"""Student's paired t-test, with its interval and the sample size that would settle it.

SciPy is not in a torch experiment's lock, and importing it would slow every `status`. The tests
hold this module against it.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

LEVEL = 0.05
"""The chance of any verdict but `unclear`, where there is no true effect."""
_POWER = 0.8
_MOST_EXACT_SEEDS = 200
_BISECTIONS = 100


class PairedTest(NamedTuple):
    difference: float
    low: float
    high: float
    p: float
    """The two-sided p-value, times the number of tests and at most 1."""


def paired_test(differences: Sequence[float], tests: int = 1) -> PairedTest:
    """Test whether the mean of two or more differences is zero.

    With several `tests`, Bonferroni's correction widens the interval and raises p to match.
    """
    mean, degrees = statistics.fmean(differences), len(differences) - 1
    error = statistics.stdev(differences) / math.sqrt(len(differences))
    if not error:
        return PairedTest(mean, mean, mean, 0.0 if mean else 1.0)
    margin = critical_t(LEVEL / tests, degrees) * error
    p = min(1.0, tests * two_sided_p(mean / error, degrees))
    return PairedTest(mean, mean - margin, mean + margin, p)


def seeds_needed(differences: Sequence[float], tests: int = 1) -> int | None:
    """Return how many pairs would show a difference like this one four times in five.

    There is no such number if the mean is zero.
    """
    mean, spread = statistics.fmean(differences), statistics.stdev(differences)
    if abs(mean) <= spread * 1e-9:
        return None
    level, ratio, normal = LEVEL / tests, spread / abs(mean), statistics.NormalDist()
    count = math.ceil(((normal.inv_cdf(1 - level / 2) + normal.inv_cdf(_POWER)) * ratio) ** 2)
    count = max(count, len(differences) + 1)
    # Student's t needs a few more than the normal distribution does.
    while count < _MOST_EXACT_SEEDS:
        both = critical_t(level, count - 1) + critical_t(2 * (1 - _POWER), count - 1)
        if count >= (both * ratio) ** 2:
            break
        count += 1
    return count


def two_sided_p(t: float, degrees: int) -> float:
    """Return the chance that Student's t lies further from zero than this."""
    x, a, b = degrees / (degrees + t * t), degrees / 2, 0.5
    rest = t * t / (degrees + t * t)
    if x < (a + 1) / (a + b + 2):
        return _incomplete_beta(x, rest, a, b)
    return 1 - _incomplete_beta(rest, x, b, a)


@functools.cache
def critical_t(p: float, degrees: int) -> float:
    """Return the t whose two-sided p-value is `p`."""
    low, high = 0.0, 1.0
    while two_sided_p(high, degrees) > p:
        low, high = high, 2 * high
    for _ in range(_BISECTIONS):
        if (middle := (low + high) / 2) in (low, high):
            break
        low, high = (middle, high) if two_sided_p(middle, degrees) > p else (low, middle)
    return high


def _incomplete_beta(x: float, rest: float, a: float, b: float) -> float:
    """Return the regularized incomplete beta function by its power series. `rest` is 1 - x."""
    if not x:
        return 0.0
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    total, term, n = 0.0, 1.0, 0
    while term > total * 1e-17:
        total += term
        term *= (a + b + n) / (a + 1 + n) * x
        n += 1
    return math.exp(a * math.log(x) + b * math.log(rest) - log_beta) / a * total

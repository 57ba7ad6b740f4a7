"""Telling whether two environment markers are equivalent. Versions of uv write them differently."""

import functools
import itertools
import re

from packaging.markers import Marker

_COMPARISON = re.compile(r"\w+ (?:[<>=!~]+|in|not in) '[^']*'")
_MOST_COMPARISONS = 10


@functools.cache
def are_equivalent(marker: str, other: str) -> bool:
    """Return whether the markers agree, whichever of their comparisons are true."""
    comparisons = sorted(set(_COMPARISON.findall(f"{marker} {other}")))
    if marker == other or not (marker and other) or len(comparisons) > _MOST_COMPARISONS:
        return marker == other
    sizes = range(len(comparisons) + 1)
    choices = (true for size in sizes for true in itertools.combinations(comparisons, size))
    return all(_holds(marker, true) == _holds(other, true) for true in choices)


def _holds(marker: str, true_comparisons: tuple[str, ...]) -> bool:
    decided = _COMPARISON.sub(lambda match: f"os_name == '{match[0] in true_comparisons}'", marker)
    return Marker(decided).evaluate({"os_name": "True"})

"""The metrics over a row's several samples: pass@k and majority voting."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Vote(NamedTuple):
    answer: str
    is_right: bool


def pass_at(k: int, right: int, count: int) -> float:
    """Return the chance that any of k samples is right, estimated without bias from `count`.

    It is the share of all choices of k among the samples that hold a right one (Chen et al. 2021).
    """
    return 1 - math.comb(count - right, k) / math.comb(count, k)


def majority_accuracy(votes: Sequence[Vote], is_same: Callable[[str, str], bool]) -> float:
    """Return whether the commonest answer is right. A tie counts by its share of right answers."""
    groups: list[list[Vote]] = []
    for vote in votes:
        if group := next((g for g in groups if is_same(vote.answer, g[0].answer)), None):
            group.append(vote)
        else:
            groups.append([vote])
    if not groups:
        return 0.0
    most = max(map(len, groups))
    return statistics.fmean(group[0].is_right for group in groups if len(group) == most)

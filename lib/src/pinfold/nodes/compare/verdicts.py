"""The verdict on one candidate, from its values and the baseline's."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from pinfold.analysis.paired import LEVEL, paired_test, seeds_needed
from pinfold.analysis.tables import counted

Word = Literal["better", "worse", "unclear"]
FIGURES = ("difference", "low", "high", "p")
_FEWEST_TO_LOSE_BY_DIVERGING = 3
"""The fewest seeds with which a side loses for diverging on all of them, and the other on none.

Between equal sides, that happens by chance in at most 2 / 4**3 of comparisons.
"""


class Verdict(TypedDict):
    """One candidate against the baseline. The figures are None with fewer than two whole pairs."""

    verdict: Word
    difference: float | None
    """The mean of the candidate's value less the baseline's."""
    low: float | None
    high: float | None
    p: float | None
    pairs: int
    """The number of seeds on which both sides have a result."""
    seeds_needed: int | None
    baseline_values: list[float | None]
    candidate_values: list[float | None]


def judge(
    baseline: Sequence[float | None], candidate: Sequence[float | None], highest: bool, tests: int
) -> Verdict:
    """Compare values by position. None is a seed that diverged, which counts against its side."""
    pairs = list(zip(baseline, candidate, strict=True))
    differences = [new - old for old, new in pairs if old is not None and new is not None]
    test = paired_test(differences, tests) if len(differences) > 1 else None
    word: Word = "unclear"
    if test and test.p < LEVEL:
        word = "better" if (test.difference > 0) == highest else "worse"
    only_candidate_diverged = sum(old is not None and new is None for old, new in pairs)
    only_baseline_diverged = sum(old is None and new is not None for old, new in pairs)
    # The seeds that survive flatter a side that diverges, so they cannot make it the winner.
    if only_candidate_diverged if word == "better" else only_baseline_diverged:
        word = "unclear"
    if len(pairs) >= _FEWEST_TO_LOSE_BY_DIVERGING:
        if only_candidate_diverged == len(pairs):
            word = "worse"
        elif only_baseline_diverged == len(pairs):
            word = "better"
    return Verdict(
        verdict=word,
        difference=test.difference if test else None,
        low=test.low if test else None,
        high=test.high if test else None,
        p=test.p if test else None,
        pairs=len(differences),
        seeds_needed=seeds_needed(differences, tests) if test and test.p >= LEVEL else None,
        baseline_values=list(baseline),
        candidate_values=list(candidate),
    )


def explain(verdict: Verdict, candidate: str, baseline: str, metric: str) -> str:
    """Return a verdict in words, with its figures and what would settle it."""
    if verdict["verdict"] == "unclear":
        claim = f"It is unclear whether {candidate} is better than {baseline}"
    else:
        claim = f"{candidate} is {verdict['verdict']} than {baseline}"
    if verdict["p"] is None:
        return f"{claim}: {counted(verdict['pairs'], 'seed')} gave a result on both sides."
    sentences = [
        f"{claim}: {metric} differs by {verdict['difference']:+.4g} over {verdict['pairs']} seeds "
        f"({1 - LEVEL:.0%} interval {verdict['low']:+.4g} to {verdict['high']:+.4g}, "
        f"p = {verdict['p']:.2g})."
    ]
    if verdict["low"] == verdict["high"]:
        sentences.append("Every seed gave the same difference, so check that the seed is used.")
    elif needed := verdict["seeds_needed"]:
        sentences.append(f"About {needed:,} seeds would settle a difference of this size.")
    elif verdict["verdict"] == "unclear" and verdict["p"] < LEVEL:
        sentences.append("The side that is ahead has diverged where the other has not.")
    elif verdict["verdict"] == "unclear":
        sentences.append("No number of seeds would settle a difference of zero.")
    return " ".join(sentences)

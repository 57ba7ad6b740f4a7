"""Splitting chains so that none in validation is nearly identical to one in training."""

import collections
import hashlib
from collections.abc import Sequence

import gemmi

Sequences = Sequence[tuple[str, ...]]
_WORD = 5


def identity(first: Sequence[str], second: Sequence[str]) -> float:
    """The share of the shorter chain's residues that a BLOSUM62 alignment matches exactly."""
    alignment = gemmi.align_string_sequences(
        list(first), list(second), [], gemmi.AlignmentScoring("b")
    )
    return alignment.match_count / min(len(first), len(second))


def clusters(sequences: Sequences, threshold: float) -> list[list[int]]:
    """Groups that close under "at least this identical", as indices.

    Only chains that share a run of five residues are aligned, which keeps unrelated ones from
    costing anything. Any two that are over 80% identical without gaps share one.
    """
    leader = list(range(len(sequences)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    holders: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
    for index, sequence in enumerate(sequences):
        words = {sequence[k : k + _WORD] for k in range(max(1, len(sequence) - _WORD + 1))}
        candidates = collections.Counter(other for word in sorted(words) for other in holders[word])
        for other, _ in candidates.most_common():
            if find(other) != find(index) and identity(sequence, sequences[other]) >= threshold:
                leader[find(index)] = find(other)
        for word in words:
            holders[word].append(index)
    groups = collections.defaultdict(list)
    for index in range(len(sequences)):
        groups[find(index)].append(index)
    return list(groups.values())


def validation_indices(sequences: Sequences, threshold: float, share: float) -> set[int]:
    """Whole clusters, in an order fixed by their content, up to a share of the chains."""

    def rank(cluster: list[int]) -> str:
        return hashlib.sha256(" ".join(min(sequences[i] for i in cluster)).encode()).hexdigest()

    groups = sorted(clusters(sequences, threshold), key=rank)
    if len(groups) < 2:
        return set()
    chosen: set[int] = set()
    for cluster in groups:
        if len(chosen) + len(cluster) <= share * len(sequences):
            chosen.update(cluster)
    smallest = min(groups, key=len)
    return chosen or set(smallest)

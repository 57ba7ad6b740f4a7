"""Predictions that need no model."""

import itertools
import random
import re
from pathlib import Path

import gemmi
from chains import Chain, read_chains
from precision import Scores, report


def at_random(out: Path, chains: Path) -> dict[str, float]:
    def score(chain: Chain) -> Scores:
        draws = random.Random(chain.entry)
        return {p: draws.random() for p in itertools.combinations(range(len(chain.residues)), 2)}

    return report(out, read_chains(chains), score)


def nearest(out: Path, chains: Path, known: Path) -> dict[str, float]:
    """The contacts of the training chain that aligns best, carried over by that alignment."""
    training = read_chains(known)

    def score(chain: Chain) -> Scores:
        relative = max(training, key=lambda other: _align(chain, other).score)
        ours = _aligned_residues(_align(chain, relative).cigar_str())
        return {(ours[i], ours[j]): 1 for i, j in relative.contacts if i in ours and j in ours}

    return report(out, read_chains(chains), score)


def _align(chain: Chain, other: Chain) -> gemmi.AlignmentResult:
    blosum62 = gemmi.AlignmentScoring("b")
    return gemmi.align_string_sequences(chain.residues, other.residues, [], blosum62)


def _aligned_residues(cigar: str) -> dict[int, int]:
    """For the other chain's residues, the query's."""
    found: dict[int, int] = {}
    query = other = 0
    for count, operation in re.findall(r"(\d+)([MID])", cigar):
        if operation == "M":
            found |= {other + k: query + k for k in range(int(count))}
        query += int(count) * (operation != "D")
        other += int(count) * (operation != "I")
    return found

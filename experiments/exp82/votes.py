"""A model's score for a pair: the number of its rollouts that state it."""

import collections
from pathlib import Path

from chains import Pair, read_chains, read_rows, stated_pairs
from precision import report


def score(out: Path, chains: Path, rollouts: Path) -> dict[str, float]:
    asked = read_chains(chains)
    lengths = {chain.entry: len(chain.residues) for chain in asked}
    votes = {entry: collections.Counter[Pair]() for entry in lengths}
    for row in read_rows(rollouts):
        pairs = stated_pairs(row["completion"], row["start"], lengths[row["entry"]])
        votes[row["entry"]].update(pairs)
    return report(out, asked, lambda chain: votes[chain.entry])

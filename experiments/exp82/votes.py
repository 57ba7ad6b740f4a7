"""A model's score for a pair: the sum of the votes of its rollouts."""

import collections
import math
from pathlib import Path
from typing import Any

from chains import Pair, read_chains, read_rows, statements_in
from precision import report


def score(out: Path, chains: Path, rollouts: Path, by_probability: bool) -> dict[str, float]:
    asked = read_chains(chains)
    lengths = {chain.entry: len(chain.residues) for chain in asked}
    votes = {entry: collections.defaultdict[Pair, float](float) for entry in lengths}
    for row in read_rows(rollouts):
        for pair, probability in probabilities(row, lengths[row["entry"]]).items():
            votes[row["entry"]][pair] += probability if by_probability else 1
    return report(out, asked, lambda chain: votes[chain.entry])


def probabilities(rollout: dict[str, Any], length: int) -> dict[Pair, float]:
    """Return for each stated pair the probability of its two positions, where it first came."""
    text, log_probs = rollout["completion"], rollout["log_probs"]
    # The text leaves out the <end> that stopped it.
    if len(text.split()) + (rollout["stop_reason"] == "stop_text") != len(log_probs):
        raise ValueError("The model's tokens are not the words of the contacts-v1 format.")
    found: dict[Pair, float] = {}
    for place, pair in statements_in(text, rollout["start"], length):
        found.setdefault(pair, math.exp(log_probs[place + 1] + log_probs[place + 2]))
    return found

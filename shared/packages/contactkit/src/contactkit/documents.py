"""A chain's sequence and contacts, from a document that states them in a shuffled order."""

import re
from typing import NamedTuple

from contactkit.residues import LETTERS, UNKNOWN

_POSITIONS = 2000
"""The number of position tokens. A chain starts at any of them, and wraps around."""


class Chain(NamedTuple):
    sequence: str
    contacts: list[tuple[int, int]]
    """The pairs of residues that touch, counted from 0, with the lower number first."""


def read_chain(document: str) -> Chain:
    (start,) = re.findall(r"<n-term> <p(\d+)>", document)

    def number(position: str) -> int:
        return (int(position) - int(start)) % _POSITIONS

    residues = {number(at): name for at, name in re.findall(r"<p(\d+)> <([A-Z]{3})>", document)}
    sequence = "".join(LETTERS.get(residues[n], UNKNOWN) for n in range(len(residues)))
    pairs = (sorted(map(number, at)) for at in re.findall(r"<contact> <p(\d+)> <p(\d+)>", document))
    return Chain(sequence, sorted((first, second) for first, second in pairs))

"""Protein chains, as contacts-v1 documents state them."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

POSITIONS = 2000
"""A document numbers its residues from any start, and wraps around here."""
MIN_SEPARATION = 6
Pair = tuple[int, int]


class Chain(NamedTuple):
    entry: str
    residues: list[str]
    contacts: set[Pair]


def read_rows(file: Path) -> Iterator[dict[str, Any]]:
    with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as lines:
        yield from map(json.loads, lines)


def read_chains(file: Path) -> list[Chain]:
    return [parse(row["entry"], row["document"]) for row in read_rows(file)]


def parse(entry: str, document: str) -> Chain:
    sequence, _, statements = document.partition("<begin_statements>")
    (start,) = map(int, re.findall(r"<n-term> <p(\d+)>", sequence))
    named = re.findall(r"<p(\d+)> <([A-Z]{3})>", sequence)
    residues = [name for _, name in sorted(((int(at) - start) % POSITIONS, n) for at, n in named)]
    return Chain(entry, residues, stated_pairs(statements, start, len(residues)))


def stated_pairs(text: str, start: int, length: int) -> set[Pair]:
    """As residues i < j. A pair that is too close, or outside the chain, does not count."""
    pairs = set()
    for positions in re.findall(r"<contact> <p(\d+)> <p(\d+)>", text):
        i, j = sorted((int(at) - start) % POSITIONS for at in positions)
        # The vocabulary has further positions, which no document uses.
        if j - i >= MIN_SEPARATION and j < length and max(map(int, positions)) < POSITIONS:
            pairs.add((i, j))
    return pairs

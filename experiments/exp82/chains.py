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
_STATEMENT = re.compile(r"<contact> <p(\d+)> <p(\d+)>")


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
    return {pair for _, pair in statements_in(text, start, length)}


def statements_in(text: str, start: int, length: int) -> Iterator[tuple[int, Pair]]:
    """Yield the number of each statement's first word, and its pair, as residues i < j.

    A pair that is too close, or outside the chain, does not count.
    """
    words = text.split()
    for place in range(len(words)):
        if stated := _STATEMENT.fullmatch(" ".join(words[place : place + 3])):
            positions = list(map(int, stated.groups()))
            i, j = sorted((at - start) % POSITIONS for at in positions)
            # The vocabulary has further positions, which no document uses.
            if j - i >= MIN_SEPARATION and j < length and max(positions) < POSITIONS:
                yield place, (i, j)

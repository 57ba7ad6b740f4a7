"""Summary statistics of the table of chains."""

import collections
import math
from pathlib import Path

import pyarrow.parquet as pq


def count(out: Path, chains: Path) -> dict[str, float]:
    rows = pq.read_table(chains / "validation").to_pylist()
    letters = collections.Counter(letter for row in rows for letter in row["text"].split())
    shares = [number / letters.total() for number in letters.values()]
    return {
        "eval/contacts_per_residue": sum(len(row["contacts"]) for row in rows) / letters.total(),
        "eval/residue_entropy": -sum(share * math.log(share) for share in shares),
    }

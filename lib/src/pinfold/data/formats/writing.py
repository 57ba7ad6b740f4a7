"""Writing a node's rows as JSON lines, with one output file for each file of its source."""

import datetime
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pinfold.data.sources.file_names import split_name
from pinfold.spec.errors import InputError, brief

REMOVED = "_removed.log"
"""The file with a sample of what a node removed. Its name keeps it from being read as data."""
SAMPLE_ROWS, SAMPLE_CHARACTERS = 20, 300


@dataclass
class Removals:
    """The counts and sample rows that a function of the harness reports for one file."""

    counts: dict[str, int] = field(default_factory=dict)
    constants: dict[str, int] = field(default_factory=dict)
    """Metrics that are the same for every file, and so are not added up."""
    sample: list[dict[str, Any]] = field(default_factory=list)


def as_line(row: object) -> bytes:
    if not isinstance(row, dict):
        raise InputError(f'a row must be a dict, such as {{"text": ...}}, not {brief(row)}.')
    try:
        return _ENCODER.encode(row).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a row cannot be written as JSON: {error}.") from None


def sample_lines(sample: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(map(as_line, itertools.islice(sample, SAMPLE_ROWS)))


def output_names(names: Sequence[str], ending: str = ".jsonl") -> list[str]:
    """Return the names with another ending, numbered if their order would change."""
    plain = [f"{split_name(name)[0]}{ending}" for name in names]
    if all(first < second for first, second in itertools.pairwise(plain)):
        return plain
    return [f"{number:06}-{name.rpartition('/')[2]}" for number, name in enumerate(plain)]


def _as_plain(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if hasattr(value, "tolist"):  # An array or a number of NumPy.
        return value.tolist()
    raise TypeError(f"it holds {brief(value)}. Leave that out, or make it text")


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_as_plain)

"""An audit's findings, and helpers for locating them in a file's text."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from pinfold.project.project import read_text
from pinfold.spec.errors import InputError

ALLOW = "audit: allow"
"""The comment that exempts its line from the audit."""
MAX_FILE_BYTES = 2**20
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".parquet", ".gz", ".zst", ".whl", ".tar", ".csv", ".lock")
_CURVE_ROW = re.compile(r'(?m)^ +\{"step": \d+(?:, "[a-z_/]+": (?:[-+.e\d]+|null))*\},?$')
"""A row of a committed curve. Such rows hold only numbers, yet are most of an experiment's text."""


@dataclass(frozen=True, order=True)
class Finding:
    file: Path
    line: int
    rule: str
    message: str
    fix: str


@functools.lru_cache(maxsize=4)
def written_text(file: Path) -> str:
    """Return a file's hand-written text: none for data, vocabularies, or large or binary files."""
    generated = file.suffix in _DATA_SUFFIXES or file.name == "tokenizer.json"
    if generated or file.stat().st_size > MAX_FILE_BYTES:
        return ""
    try:
        return _CURVE_ROW.sub("", read_text(file))
    except InputError:
        content = file.read_bytes()
        return "" if b"\0" in content else content.decode("latin-1")


def line_of(text: str, *needles: str) -> int:
    """Return the line number of the first needle that occurs in the text, or 1 if none does."""
    at = next((text.find(needle) for needle in needles if needle in text), 0)
    return text.count("\n", 0, at) + 1


def matching_lines(text: str, pattern: re.Pattern[str]) -> dict[int, re.Match[str]]:
    matches: dict[int, re.Match[str]] = {}
    line, counted = 1, 0
    for match in pattern.finditer(text):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        matches.setdefault(line, match)
    return {line: match for line, match in matches.items() if not is_allowed(text, line)}


def is_allowed(text: str, line: int) -> bool:
    return ALLOW in text and ALLOW in text.split("\n")[line - 1]

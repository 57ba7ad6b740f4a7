"""A fault, and the text that it is found in."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from pinfold.project.project import read_text
from pinfold.spec.errors import InputError

ALLOW = "audit: allow"
"""In a comment, this lets its line pass."""
MAX_FILE_BYTES = 2**20
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".parquet", ".gz", ".zst", ".whl", ".tar", ".csv", ".lock")
_CURVE_ROW = re.compile(r'(?m)^ +\{"step": \d+(?:, "[a-z_/]+": (?:[-+.e\d]+|null))*\},?$')
"""Numbers only, and most of the text of an experiment with committed results."""


@dataclass(frozen=True, order=True)
class Finding:
    file: Path
    line: int
    rule: str
    message: str
    fix: str


@functools.lru_cache(maxsize=4)
def written_text(file: Path) -> str:
    """What a person wrote. Empty for data, vocabularies and other large or binary files."""
    generated = file.suffix in _DATA_SUFFIXES or file.name == "tokenizer.json"
    if generated or file.stat().st_size > MAX_FILE_BYTES:
        return ""
    try:
        return _CURVE_ROW.sub("", read_text(file))
    except InputError:
        content = file.read_bytes()
        return "" if b"\0" in content else content.decode("latin-1")


def line_of(text: str, *needles: str) -> int:
    """The first line that holds the first needle that any line holds, or else 1."""
    at = next((text.find(needle) for needle in needles if needle in text), 0)
    return text.count("\n", 0, at) + 1


def matching_lines(text: str, pattern: re.Pattern[str]) -> dict[int, re.Match[str]]:
    found: dict[int, re.Match[str]] = {}
    line, counted = 1, 0
    for match in pattern.finditer(text):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        found.setdefault(line, match)
    return {line: match for line, match in found.items() if not is_allowed(text, line)}


def is_allowed(text: str, line: int) -> bool:
    return ALLOW in text and ALLOW in text.split("\n")[line - 1]

"""Rows whose fields each have a meaning, as those of chats, pairs and tasks do."""

import ast
import contextlib
import dataclasses
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.data.files import files_of
from pinfold.data.parts import Part
from pinfold.data.readers import Row, read_rows
from pinfold.data.streams import is_unicode
from pinfold.spec.data import Source
from pinfold.spec.errors import InputError, brief

_MOST_NAMED = 20
IN_A_HEADER = (
    "chosen",
    "messages",
    "conversations",
    "instruction",
    "prompt",
    "question",
    "query",
    "ctx",
)
_LISTS = ("choices", "options", "endings", "tools", "history")
_OBJECTS = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")


@dataclass(frozen=True)
class Record:
    where: str
    fields: dict[str, Any]
    """Under lower-case names, and without those that are null."""
    names: frozenset[str]
    """Of all fields, null ones too."""
    ignored: frozenset[str] = frozenset()
    """The names that the user has asked to leave out, here and in what this row holds."""
    split: str = "train"
    """Of a run's data. Empty for a row that is no run's."""

    @classmethod
    def of(
        cls, value: object, where: str, ignored: frozenset[str] = frozenset(), split: str = "train"
    ) -> "Record":
        if not isinstance(value, dict):
            raise InputError(f"{where}: expected an object with named fields, not {brief(value)}.")
        given = {name: one for name, one in value.items() if one is not None}
        fields = {name.strip().lower(): one for name, one in given.items()}
        if len(fields) < len(given):
            raise InputError(f"{where}: two fields differ only in letter case. Keep one.")
        kept = {name: one for name, one in fields.items() if name not in ignored}
        names = frozenset(name.strip().lower() for name in value) - ignored
        return cls(where, kept, names, ignored, split)

    def inner(self, value: object) -> "Record":
        return Record.of(value, self.where, self.ignored, self.split)

    def named(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self.fields), None)

    def first(self, names: Iterable[str]) -> Any:
        return next((self.fields[name] for name in names if name in self.fields), None)

    def text(self, value: object, what: str) -> str:
        if not isinstance(value, str):
            raise self.error(f"{what} must be text, not {brief(value)}.")
        if not is_unicode(value):
            raise self.error(f"{what} is not UTF-8 text. Save the file as UTF-8.")
        return value

    @property
    def ignore_setting(self) -> str:
        return f"data.{self.split}.ignore" if self.split else "its source's `ignore`"

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

    def lost(self, names: str | Sequence[str], how: str) -> InputError:
        """`how` is the way to use these fields."""
        names = [names] if isinstance(names, str) else names[:_MOST_NAMED]
        listed = ",".join([*sorted(self.ignored), *names])
        way = f"--set {shlex.quote(f'{self.ignore_setting}={listed}')}"
        way = way if self.split else f"{self.ignore_setting} or --ignore {shlex.quote(listed)}"
        return self.error(
            f"{', '.join(map(brief, names))} would not reach the tokens. {how}, or leave it out "
            f"with {way}."
        )


def read_records(
    source: Source, split: str = "train", has_plain_text: bool = False
) -> Iterator[Record]:
    ignored = frozenset(name.strip().lower() for name in source.ignore or ())
    for file in files_of(source):
        # Text has no fields, so such a file can only hold JSON.
        holds_json = file.format == "text" and not has_plain_text
        part = Part(dataclasses.replace(file, format="jsonl") if holds_json else file)
        header = (*IN_A_HEADER, source.column.lower()) if has_plain_text else IN_A_HEADER
        for line, row in read_rows(part, source, header):
            where = part.place(line)
            if file.format in ("parquet", "arrow"):
                row = {name: _as_written(value) for name, value in row.items()}
            elif file.format in ("csv", "tsv"):
                row = _with_lists(row, where, ignored)
            yield Record.of(row, where, ignored, split)


def _as_written(value: object) -> object:
    """Parquet gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _as_written(one) for key, one in value.items() if one is not None}
    return list(map(_as_written, value)) if isinstance(value, list) else value


def _with_lists(row: Row, where: str, ignored: frozenset[str]) -> Row:
    """A cell holds turns or choices as JSON, or as pandas prints them. Any other cell is text."""
    found: Row = {}
    for name, cell in row.items():
        is_list = name.lower() in _LISTS
        if name.lower() in ignored or (name.startswith("Unnamed: ") and cell.isdecimal()):
            continue
        if _OBJECTS.match(cell) or (is_list and cell.lstrip().startswith(("[", "{"))):
            found[name] = _literal(cell.strip(), f"{where}: {brief(name)}")
        else:
            found[name] = cell or (None if is_list else cell)
    return found


def _literal(cell: str, what: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        # NumPy prints a list with no commas, and Python would join its texts into one.
        if repr(value := ast.literal_eval(cell)) == cell:
            return value
    raise InputError(f"{what} looks like a list, and is not JSON. Save the file as JSON lines.")

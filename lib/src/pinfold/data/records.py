"""Streaming whole rows, such as preference pairs, from JSON, JSON lines or Parquet."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from pinfold.data.files import DataFile, files_of, reading
from pinfold.data.readers import (
    MAX_DOCUMENT_CHARACTERS,
    PARQUET_BATCH_ROWS,
    is_unicode,
    open_parquet,
    open_text,
    place,
)
from pinfold.spec.data import Source
from pinfold.spec.errors import InputError, brief

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_CHUNK_CHARACTERS = 2**16
_MOST_NAMED = 20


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

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

    def lost(self, names: str | Sequence[str], how: str) -> InputError:
        """`how` is the way to use these fields."""
        names = [names] if isinstance(names, str) else names[:_MOST_NAMED]
        ignore = f"data.{self.split}.ignore={','.join([*sorted(self.ignored), *names])}"
        return self.error(
            f"{', '.join(map(brief, names))} would not reach the tokens. {how}, or leave it out "
            f"with --set {shlex.quote(ignore)}."
        )


def read_records(source: Source, split: str = "train") -> Iterator[Record]:
    ignored = frozenset(name.strip().lower() for name in source.ignore or ())
    for file in files_of(source):
        with reading(file), file.location.open() as stream:
            rows = _parquet(stream) if file.format == "parquet" else _json(open_text(stream), file)
            for line, row in rows:
                yield Record.of(row, place(file, line), ignored, split)


def _parquet(stream: IO[bytes]) -> Iterator[tuple[int, object]]:
    batches = open_parquet(stream).iter_batches(PARQUET_BATCH_ROWS, use_threads=False)
    rows = (row for batch in batches for row in batch.to_pylist())
    return enumerate(({name: _as_written(v) for name, v in row.items()} for row in rows), 1)


def _as_written(value: object) -> object:
    """Parquet gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _as_written(one) for key, one in value.items() if one is not None}
    return list(map(_as_written, value)) if isinstance(value, list) else value


def _with_each_name_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise KeyError(Counter(name for name, _ in pairs).most_common(1)[0][0])
    return found


def _json(text: IO[str], file: DataFile) -> Iterator[tuple[int, object]]:
    """Values one after another, or inside a list, however they are spread over lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_with_each_name_once)
    held, at, line, in_list = "", 0, 1, False
    while True:
        gap = _BETWEEN_ROWS.match(held, at)
        start = gap.end() if gap else at
        line, at = line + held.count("\n", at, start), start
        if held.startswith("]" if in_list else "[", at):
            at, in_list = at + 1, not in_list
            continue
        try:
            value, end = decoder.raw_decode(held, at)
        except RecursionError:
            raise InputError(f"{place(file, line)}: this row is nested too deeply.") from None
        except KeyError as error:
            twice = f"the field {brief(error.args[0])} is there twice. Keep one."
            raise InputError(f"{place(file, line)}: {twice}") from None
        except ValueError as error:
            unread = len(held) - at
            more = unread <= MAX_DOCUMENT_CHARACTERS and text.read(max(_CHUNK_CHARACTERS, unread))
            if more:
                held, at = held[at:] + more, 0
                continue
            if not unread and not in_list:
                return
            raise _broken(error, held[at:], at, file, line) from None
        yield line, value
        line, at = line + held.count("\n", at, end), end


def _broken(error: ValueError, rest: str, at: int, file: DataFile, line: int) -> InputError:
    """`rest` is the text from the row's start, which is at `at` and on `line`."""
    inside = max(0, getattr(error, "pos", at) - at)
    why = getattr(error, "msg", str(error))
    is_cut = why.startswith("Unterminated") or inside >= len(rest) - 10
    if is_cut and len(rest) > MAX_DOCUMENT_CHARACTERS:
        return InputError(
            f"{place(file, line)}: a row may have at most {MAX_DOCUMENT_CHARACTERS:,} characters."
        )
    fault = line + rest.count("\n", 0, inside)
    later = f" on line {fault}" if fault > line and not is_cut else ""
    return InputError(
        f"{place(file, line)}: this is not a whole JSON row ({why}{later}). Fix or remove it."
    )

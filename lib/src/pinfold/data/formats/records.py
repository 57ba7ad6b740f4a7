"""Rows whose fields each have a meaning, as those of chats, pairs and tasks do."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pinfold.data.formats.set_rows import set_rows
from pinfold.data.formats.streams import is_unicode
from pinfold.data.sources.files import files_of
from pinfold.data.sources.parts import Part
from pinfold.spec.errors import InputError, brief
from pinfold.spec.sources import Source

_MOST_FIELDS_NAMED = 20


@dataclass(frozen=True)
class RowRecord:
    where: object
    """The row's file and line. Error messages start with `str(where)`."""
    fields: dict[str, Any]
    """The fields that are not null, under lower-case names."""
    names: frozenset[str]
    """The names of all fields, null ones too."""
    ignored: frozenset[str] = frozenset()
    """The names that the user has asked to leave out, here and in what this row holds."""
    split: str = "train"
    """The split of a run's data that has this row. It is empty for an evaluation's rows."""
    preferred: Collection[str] = ()
    """The names set in the source's `fields`, which win over other names for the same thing."""

    @classmethod
    def of(
        cls,
        value: object,
        where: object,
        ignored: frozenset[str] = frozenset(),
        split: str = "train",
        preferred: Collection[str] = (),
    ) -> "RowRecord":
        if not isinstance(value, dict):
            raise InputError(f"{where}: expected an object with named fields, not {brief(value)}.")
        non_null = {name: item for name, item in value.items() if item is not None}
        fields = {name.strip().lower(): item for name, item in non_null.items()}
        if len(fields) < len(non_null):
            raise InputError(f"{where}: two fields differ only in letter case. Keep one.")
        kept = {name: item for name, item in fields.items() if name not in ignored}
        names = frozenset(name.strip().lower() for name in value) - ignored
        return cls(where, kept, names, ignored, split, preferred)

    def inner(self, value: object) -> "RowRecord":
        return RowRecord.of(value, self.where, self.ignored, self.split)

    def named(self, names: Iterable[str]) -> str | None:
        present = [name for name in names if name in self.fields]
        return min(present, key=lambda name: name not in self.preferred) if present else None

    def first(self, names: Iterable[str]) -> Any:
        return self.fields[name] if (name := self.named(names)) else None

    def text(self, value: object, what: str) -> str:
        if not isinstance(value, str):
            raise self.error(f"{what} must be text, not {brief(value)}.")
        if not is_unicode(value):
            raise self.error(f"{what} is not UTF-8 text. Save the file as UTF-8.")
        return value

    @property
    def ignore_setting(self) -> str:
        return f"data.{self.split}.ignore" if self.split else "its source's `ignore`"

    def way_to_set(self, setting: str, value: str) -> str:
        """Return the flag or setting with which a user changes this row's source, for a message."""
        if self.split:
            return f"--set {shlex.quote(f'data.{self.split}.{setting}={value}')}"
        name, _, key = setting.partition(".")
        flag = f"--{name.replace('_', '-')} {shlex.quote(f'{key}={value}' if key else value)}"
        return f"its source's `{name}` or {flag}"

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

    def lacking(self, needs: str, example: str) -> InputError:
        """Return the error for a row that is in no known layout."""
        names = list(self.fields)[:_MOST_FIELDS_NAMED]
        listed = ", ".join(name if len(name) <= 40 else brief(name) for name in names) or "none"
        fix = f"If they have other names, use {self.way_to_set(f'fields.{example}', 'NAME')}."
        if isinstance(self.where, _Place) and self.where.part.file.format in ("csv", "tsv"):
            fix += (
                f" If the file has no header, use {self.way_to_set('columns', f'{example},...')}."
            )
        return self.error(f"{needs}, and this row has: {listed}. {fix}")

    def lost(self, names: str | Sequence[str], how: str) -> InputError:
        """Return the error for fields that would be dropped. `how` is the way to use them."""
        names = [names] if isinstance(names, str) else names[:_MOST_FIELDS_NAMED]
        way = self.way_to_set("ignore", ",".join([*sorted(self.ignored), *names]))
        return self.error(
            f"{', '.join(map(brief, names))} would not reach the tokens. {how}, or leave it out "
            f"with {way}."
        )


def read_records(
    source: Source, split: str = "train", has_plain_text: bool = False
) -> Iterator[RowRecord]:
    for file in files_of(source):
        yield from records_in(Part(file), source, split, has_plain_text)


def records_in(
    part: Part, source: Source, split: str, has_plain_text: bool = False
) -> Iterator[RowRecord]:
    ignored, last_line, on_this_line = source.ignored, 0, 0
    for line, row in set_rows(part, source, has_plain_text):
        last_line, on_this_line = line, on_this_line + 1 if line == last_line else 1
        yield RowRecord.of(
            row, _Place(part, line, on_this_line), ignored, split, source.fields or ()
        )


class _Place(NamedTuple):
    """A row's location, formatted only on demand because that reads the file up to the part."""

    part: Part
    line: int
    number: int
    """The row's number, from 1, among those that start on its line, as in a one-line JSON list."""

    def __str__(self) -> str:
        return self.part.place(self.line) + (f", row {self.number}" if self.number > 1 else "")

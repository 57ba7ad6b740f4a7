"""CSV and TSV, as spreadsheets and pandas save them."""

import contextlib
import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO

from pinfold.data.formats import streams
from pinfold.data.formats.headless import Table, with_given_columns, with_known_layout
from pinfold.data.sources.parts import Part
from pinfold.spec.errors import InputError, brief
from pinfold.spec.sources import Source

SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;"}
TITLE_LINES = 10
_FIX = "Quote every cell that holds the separator, a quote or a line end, or save it as JSON lines."


def csv_rows(
    text: IO[str], part: Part, source: Source, set_fields: Collection[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row with its line. The header of a set probably has one of `set_fields`."""
    csv.field_size_limit(streams.MAX_DOCUMENT_CHARACTERS)
    lines = streams.lines_of(text, part)
    opening = list(itertools.islice(lines, 10 * TITLE_LINES))
    separator, skipped, columns = _find_table(opening, part.file.format, source, set_fields)
    header = "".join(opening[skipped : skipped + 1])
    is_spaced = 0 < header.count(separator) == header.count(f"{separator} ")
    # Without `strict`, a stray quote would swallow the rows that follow it.
    rows = csv.reader(
        itertools.chain(opening[skipped:], lines),
        delimiter=separator,
        skipinitialspace=is_spaced,
        strict=True,
    )
    names = _names(list(columns), part, skipped + 1)
    widest = "the table" if columns else f"the header on line {skipped + 1}"
    line = skipped + 1
    try:
        for cells in rows:
            if not names:
                names = _names(cells, part, line)
            elif len(cells) == len(names) and any(cells):
                if separator == "\t" and _swallows_rows(cells):
                    raise csv.Error("a quote opens a cell, and the lines after it look like rows")
                yield line, dict(zip(names, cells, strict=True))
            elif any(map(str.strip, cells)):
                raise InputError(
                    f"{part.place(line)}: this row has {len(cells)} cells, and {widest} has "
                    f"{len(names)}. {_FIX}"
                )
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{part.place(line)}: this row cannot be read ({error}). {_FIX}") from None


def _find_table(
    lines: list[str], format: str, source: Source, set_fields: Collection[str]
) -> Table:
    separators = SEPARATORS[format]
    if source.columns:
        return with_given_columns(lines, separators, TITLE_LINES, source.columns)
    if set_fields and (table := with_known_layout(lines, separators, TITLE_LINES, set_fields)):
        return table
    return Table(*find_header(lines, separators, set_fields or [source.column.lower()]))


def _swallows_rows(cells: list[str]) -> bool:
    """Return whether a quoted cell seems to have swallowed the rows after it.

    Many TSV files have no quoting, so a quote at a cell's start may be text.
    """
    lines = "\t".join(cells).split("\n")
    tabs = len(cells) - 1
    return len(lines) > 1 and tabs > 0 and all(line.count("\t") == tabs for line in lines)


def _names(cells: list[str], part: Part, line: int) -> list[str]:
    """Return a header's column names. A blank one, as of an index, is named as pandas does."""
    names = [cell.strip() or f"Unnamed: {number}" for number, cell in enumerate(cells)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"{part.place(line)}: two columns are named {brief(name)}. Rename one."
            )
    return names


def find_header(lines: list[str], separators: str, expected: Collection[str]) -> tuple[str, int]:
    """Return the separator, and how many lines stand above the header."""
    filled = [number for number, line in enumerate(lines) if line.strip()][:TITLE_LINES]
    tried = [_Guess(lines, number, separator) for number in filled for separator in separators]
    # A line with several expected names, and all of them, is the header whatever stands above it.
    for guess in tried if len(expected) > 1 else ():
        if all(guess.names_any([name]) for name in expected):
            return guess.separator, guess.number
    tables = [guess for guess in tried if guess.opens_a_table and guess.has_a_title_above]
    # Below the start of a table, a name that is expected is only a cell.
    last = tables[0].number if tables else len(lines)
    named = [guess for guess in tried if guess.has_a_title_above and guess.names_any(expected)]
    named = [guess for guess in named if guess.number <= last]
    # An unusual separator must be in the first line too, as when a spreadsheet pads its title.
    # Otherwise the file may be one column of prose.
    plain = [
        guess
        for guess in tables
        if guess.separator == separators[0] or guess.separator in lines[filled[0]]
    ]
    if best := next(iter((*named, *plain)), None):
        return best.separator, best.number
    return separators[0], next(iter(filled), 0)


@dataclass(frozen=True)
class _Guess:
    """A guess that one of a file's first lines is its header, with a certain separator."""

    lines: list[str]
    number: int
    separator: str

    @property
    def opens_a_table(self) -> bool:
        """Whether the line names two columns or more, and most rows have as many cells."""
        with contextlib.suppress(csv.Error):
            rows = csv.reader(self.lines[self.number :], delimiter=self.separator)
            widths = [len(cells) for cells in rows if cells]
            return self._width(self.number) > 1 and widths.count(widths[0]) > len(widths) / 2
        return False

    @property
    def has_a_title_above(self) -> bool:
        """Whether only a title, or nothing, is above the line, and it is not in a quoted cell."""
        most = max(1, self._width(self.number) - 1)
        is_quoted = "".join(self.lines[: self.number]).count('"') % 2
        return not is_quoted and all(self._width(number) <= most for number in range(self.number))

    def names_any(self, expected: Collection[str]) -> bool:
        return any(name.lower() in expected for name in self._cells(self.number))

    def _width(self, number: int) -> int:
        """Return how many cells a line has, up to its last that is not blank."""
        return max((at for at, cell in enumerate(self._cells(number), 1) if cell), default=0)

    def _cells(self, number: int) -> list[str]:
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([self.lines[number]], delimiter=self.separator))
            return list(map(str.strip, cells))
        return []

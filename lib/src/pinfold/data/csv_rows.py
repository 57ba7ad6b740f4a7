"""CSV and TSV, as spreadsheets and pandas save them."""

import contextlib
import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import IO

from pinfold.data import streams
from pinfold.data.parts import Part
from pinfold.spec.errors import InputError, brief

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;"}
_TITLE_LINES = 10
_FIX = "Quote every cell that holds the separator, a quote or a line end, or save it as JSON lines."


def csv_rows(
    text: IO[str], part: Part, expected: Collection[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """`expected` holds lower-case names of which the header probably has one."""
    csv.field_size_limit(streams.MAX_DOCUMENT_CHARACTERS)
    lines = streams.lines_of(text, part)
    opening = list(itertools.islice(lines, 10 * _TITLE_LINES))
    separator, skipped = _find_header(opening, _SEPARATORS[part.file.format], expected)
    # Unless it is strict, a stray quote would swallow the rows that follow it.
    rows = csv.reader(itertools.chain(opening[skipped:], lines), delimiter=separator, strict=True)
    names: list[str] = []
    line = skipped + 1
    try:
        for cells in rows:
            if not names:
                names = _names(cells, part, line)
            elif len(cells) == len(names) and any(cells):
                yield line, dict(zip(names, cells, strict=True))
            elif any(map(str.strip, cells)):
                raise InputError(
                    f"{part.place(line)}: this row has {len(cells)} cells, and the header on line "
                    f"{skipped + 1} has {len(names)}. {_FIX}"
                )
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{part.place(line)}: this row cannot be read ({error}). {_FIX}") from None


def _names(cells: list[str], part: Part, line: int) -> list[str]:
    """A column with no name, such as pandas's index, is called as pandas calls it."""
    names = [cell.strip() or f"Unnamed: {number}" for number, cell in enumerate(cells)]
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise InputError(f"{part.place(line)}: two columns are named {brief(name)}. Rename one.")
    return names


def _find_header(lines: list[str], separators: str, expected: Collection[str]) -> tuple[str, int]:
    """The separator, and how many lines of title stand above the header."""
    filled = [number for number, line in enumerate(lines) if line.strip()]
    names = {
        separator: [[*filter(None, map(str.strip, _cells(lines[n], separator)))] for n in filled]
        for separator in separators
    }
    tried = [(row, one) for row in range(min(len(filled), _TITLE_LINES)) for one in separators]
    for row, separator in tried:
        header, above = names[separator][row], names[separator][:row]
        is_title = all(len(cells) < max(2, len(header)) for cells in above)
        if is_title and any(name.lower() in expected for name in header):
            return separator, filled[row]
    for row, separator in tried:
        is_title = all(len(cells) < 2 for cells in names[separator][:row])
        if (
            is_title
            and len(names[separator][row]) > 1
            and _is_even(lines[filled[row] :], separator)
        ):
            return separator, filled[row]
    return separators[0], next(iter(filled), 0)


def _cells(line: str, separator: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator))
    return []


def _is_even(lines: list[str], separator: str) -> bool:
    """Whether most rows have as many cells as the first."""
    with contextlib.suppress(csv.Error):
        widths = [len(cells) for cells in csv.reader(lines, delimiter=separator) if cells]
        return widths.count(widths[0]) > len(widths) / 2
    return False

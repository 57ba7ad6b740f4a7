"""Tables with no header: their columns are given, or are those of a well-known layout."""

import contextlib
import csv
import string
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from pinfold.data.answers import values_of

_MMLU_CHOICES = 4
_ENOUGH_ROWS = 40
"""Among this many questions, each of four choices is all but sure to be right once."""


class Table(NamedTuple):
    separator: str
    skipped: int
    """The number of lines above the table."""
    columns: Sequence[str] = ()
    """The names of the columns. If there are none, the table's first line is its header."""


def with_given_columns(
    lines: list[str], separators: str, title_lines: int, columns: Sequence[str]
) -> Table:
    """Find where a table with these columns starts. A header that repeats them is passed over."""
    for table, rows in _candidates(lines, separators, title_lines):
        if len(rows[0]) == len(columns):
            is_header = [cell.lower() for cell in rows[0]] == [name.lower() for name in columns]
            return table._replace(columns=() if is_header else columns)
    return Table(separators[0], 0, columns)


def with_known_layout(
    lines: list[str], separators: str, title_lines: int, header_names: Collection[str]
) -> Table | None:
    """Recognise MMLU's question, choices and letter, or MGSM's question and number."""
    for table, rows in _candidates(lines, separators, title_lines):
        width = len(rows[0])
        whole = [row for row in rows if len(row) == width]
        if width < 2 or rows[0][0].lower() in header_names:
            continue
        if not _are_questions([row[0] for row in whole]):
            continue
        if width == 2 and values_of(rows[0][1]) and _mostly([values_of(r[1]) for r in whole]):
            return table._replace(columns=("question", "answer"))
        letters, answers = [*string.ascii_uppercase[: width - 2]], [r[-1].upper() for r in whole]
        is_lettered = answers[0] in letters and _mostly([one in letters for one in answers])
        if 4 <= width <= len(string.ascii_uppercase) and is_lettered:
            # If the last choice is never right, a column that is no choice may stand before them.
            is_sure = letters[-1] in answers or (
                len(letters) == _MMLU_CHOICES and len(whole) < _ENOUGH_ROWS
            )
            if is_sure:
                return table._replace(columns=("question", *letters, "answer"))
    return None


def _candidates(
    lines: list[str], separators: str, title_lines: int
) -> Iterator[tuple[Table, list[list[str]]]]:
    """Yield each way to read the lines as a table below some titles, with its rows."""
    for separator in separators:
        rows: list[tuple[int, list[str]]] = []
        reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
        with contextlib.suppress(csv.Error):
            for cells in reader:
                if any(stripped := [cell.strip() for cell in cells]):
                    rows.append((start, stripped))
                start = reader.line_num
        for number, (skipped, cells) in enumerate(rows[:title_lines]):
            if any(cells[1:]):  # A title has one cell, though a spreadsheet fills its line up.
                yield Table(separator, skipped), [row for _, row in rows[number:]]
                break


def _are_questions(cells: list[str]) -> bool:
    """Ids are single words, and subjects repeat."""
    are_sentences = _mostly([" " in cell or not cell.isascii() for cell in cells])
    return are_sentences and 2 * len(set(cells)) > len(cells)


def _mostly(flags: Sequence[object]) -> bool:
    return 2 * sum(map(bool, flags)) > len(flags)

"""Tables with no header: their columns are given, or are those of a well-known layout."""

import contextlib
import csv
import string
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from pinfold.data.sets.answers import values_of

_MMLU_CHOICES = 4
_ENOUGH_ROWS = 40
"""Among this many questions, each of four choices is almost sure to be right at least once."""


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
        whole = [row for row in rows if len(row) == len(rows[0])]
        if rows[0][0].lower() in header_names or not _are_questions([row[0] for row in whole]):
            continue
        # A spreadsheet may end every line with empty cells.
        width = max(number for row in whole for number, cell in enumerate(row, 1) if cell)
        if columns := _columns_of([row[:width] for row in whole]):
            return table._replace(columns=(*columns, *[""] * (len(rows[0]) - width)))
    return None


def _columns_of(rows: list[list[str]]) -> list[str]:
    answers, choices = [row[-1].upper() for row in rows], len(rows[0]) - 2
    if not choices:
        are_numbers = [not answer or values_of(answer) for answer in answers]
        return ["question", "answer"] if are_numbers[0] and _mostly(are_numbers) else []
    letters = list(string.ascii_uppercase[:choices])
    if not (2 <= choices == len(letters) and answers[0] in letters):
        return []
    # If the last choice is never right, a column that is no choice may stand before them.
    is_sure = letters[-1] in answers or (choices == _MMLU_CHOICES and len(rows) < _ENOUGH_ROWS)
    is_lettered = _mostly([answer in letters for answer in answers])
    return ["question", *letters, "answer"] if is_sure and is_lettered else []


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
            # A title has one cell, though a spreadsheet fills its line up. In a table of two
            # columns that would be a question with no answer, which must not be passed over.
            if any(cells[1:]) or (len(cells) == 2 and cells[0].endswith("?")):
                yield Table(separator, skipped), [row for _, row in rows[number:]]
                break


def _are_questions(cells: list[str]) -> bool:
    """Whether a column's cells look like questions, unlike one-word ids or repeated subjects."""
    are_sentences = _mostly([" " in cell or not cell.isascii() for cell in cells])
    return are_sentences and 2 * len(set(cells)) > len(cells)


def _mostly(flags: Sequence[object]) -> bool:
    return 2 * sum(map(bool, flags)) > len(flags)

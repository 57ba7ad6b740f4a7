"""Rows of a CSV file as people save it, and choosing points among rows."""

import csv
import io
import itertools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pinfold.data.files import reading
from pinfold.data.readers import open_text
from pinfold.report.scaling.law import Point
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.store.documents import Document
from pinfold.store.location import Location

MAX_CHARACTERS = 2**24
PLACE = ""
"""The key under which a row says where it is from. No column has an empty name."""
_CONDITION = re.compile(r"(.+?)(<=|>=|!=|==|=|<|>)(.*)", re.DOTALL)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def read_csv(path: str) -> list[Document]:
    with reading(path), Location.parse(path).open() as stream:
        text = open_text(stream).read(MAX_CHARACTERS + 1).removeprefix("\ufeff")
    if len(text) > MAX_CHARACTERS or "\0" in text:
        raise InputError(f"{path} is not a CSV file of at most {MAX_CHARACTERS:,} characters.")
    # Spreadsheets may name their separator in a first line.
    text = re.sub(r"\A\s*sep=.(?=\n)", "", text, flags=re.IGNORECASE)
    header = text.lstrip().partition("\n")[0]
    reader = csv.reader(
        io.StringIO(text), delimiter=max(",;\t|", key=header.count), skipinitialspace=True
    )
    with reading(path):
        lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    if len(lines) < 2:
        raise InputError(f"{path} has no rows. It needs the columns params, tokens and loss.")
    names = [name.strip().lower() for name in lines[0][1]]
    rows = []
    for number, cells in lines[1:]:
        if "".join(cells[len(names) :]).strip():
            raise InputError(
                f"{path}:{number} has {len(cells)} cells, and the header {len(names)}. Put quotes "
                "around cells that hold the separator."
            )
        row: Document = {}
        for name, cell in itertools.zip_longest(names, cells[: len(names)], fillvalue=""):
            row[name] = cell.strip() if name not in row else None  # Twice, and so ambiguous.
        rows.append(row | {PLACE: f"{path}:{number}"})
    return rows


def select(rows: Sequence[Document], conditions: Sequence[str]) -> list[Document]:
    kept = list(rows)
    for condition in conditions:
        if not (match := _CONDITION.fullmatch(condition)):
            raise InputError(
                f"--where takes COLUMN=VALUE, or !=, <, <=, > or >=, not {brief(condition)}."
            )
        column, sign, wanted = _column(rows, match[1], "--where"), match[2], match[3].strip()
        if sign in _ORDERINGS:
            bound = count_of(wanted, f"--where {column}{sign}")
            meets = [_ORDERINGS[sign](value, bound) for value in _numbers(kept, column)]
        else:
            meets = [_equal(row.get(column), wanted) == (sign != "!=") for row in kept]
        if not any(meets):
            values = list(dict.fromkeys(str(row.get(column)) for row in kept))[:12]
            raise InputError(
                f"No row has {condition}. Its {column} is one of: {', '.join(values)}."
            )
        kept = list(itertools.compress(kept, meets))
    return kept


def points_in(rows: Sequence[Document], columns: Mapping[str, str]) -> list[Point]:
    """`columns` names the column of each field of a point."""
    values = []
    for field in Point._fields:
        column = _column(rows, columns[field], f"--{field}")
        values.append(_numbers(rows, column, is_small=field == "loss"))
        for row, value in zip(rows, values[-1], strict=True):
            if not 1e-30 < value < 1e30:
                raise InputError(f"{row[PLACE]}: {column} must be a number above 0, not {value:g}.")
    return list(map(Point, *values))


def count_of(text: str, label: str) -> float:
    """A number as it is typed on a command line: 7e9, 7,000,000,000 or 7B."""
    if (value := _parse(text, decimal_comma=False)) is None or value <= 0:
        raise InputError(f"{label} takes a number above 0, such as 7e9 or 7B, not {brief(text)}.")
    return value


def _column(rows: Sequence[Document], name: str, flag: str) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row if column != PLACE))
    if (name := name.strip().lower()) not in columns:
        raise InputError(
            f"There is no column {name!r}. {list_choices(name, columns[:30])} Name it with {flag}."
        )
    return name


def _numbers(rows: Sequence[Document], column: str, is_small: bool = False) -> list[float]:
    """A comma marks decimals in a small number, or where it cannot be grouping thousands."""
    texts = [cell for row in rows if isinstance(cell := row.get(column), str) and "," in cell]
    grouped = all(re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text) for text in texts)
    found = []
    for row in rows:
        cell = row.get(column)
        value = (
            _parse(cell, bool(texts) and (is_small or not grouped))
            if isinstance(cell, str)
            else cell
        )
        if value is None:
            what = (
                "is missing, or is there twice"
                if cell is None
                else f"is {brief(cell)}, not a number"
            )
            raise InputError(
                f"{row[PLACE]}: {column} {what}. Fix the row, or leave it out with --where."
            )
        found.append(value)
    return found


def _parse(text: str, decimal_comma: bool) -> float | None:
    text = re.sub(r"[\s_'\u2019]", "", text.lower())
    if decimal_comma or re.fullmatch(r"\d{1,3}(\.\d{3}){2,}", text):
        text = re.sub(r"\.(?=\d{3}(\D|$))", "", text).replace(",", ".")
    text = re.sub(r",(?=\d{3}(\D|$))", "", text)
    try:
        value = float(text[:-1]) * _SUFFIXES[text[-1]] if text[-1:] in _SUFFIXES else float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _equal(cell: Any, wanted: str) -> bool:
    numbers = [_parse(str(one), decimal_comma=False) for one in (cell, wanted)]
    return str(cell or "").lower() == wanted.lower() or (
        None not in numbers and numbers[0] == numbers[1]
    )

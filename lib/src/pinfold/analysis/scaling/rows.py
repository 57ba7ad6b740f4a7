"""Rows of a CSV file as people save it, and choosing points among rows."""

import csv
import io
import itertools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pinfold.analysis.scaling.law import Point
from pinfold.analysis.tables import TableRow
from pinfold.data.formats.csv_rows import SEPARATORS, TITLE_LINES, find_header
from pinfold.data.formats.streams import open_text
from pinfold.data.sources.files import reading
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.field_types import FieldType
from pinfold.store.location import Location

MAX_CHARACTERS = 2**24
PLACE = ""
"""The key under which a row says where it is from. No column has an empty name."""
_CONDITION = re.compile(r"(.+?)(<=|>=|!=|==|=|<|>)(.*)", re.DOTALL)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def read_csv(path: str, columns: Sequence[str] = Point._fields) -> list[TableRow]:
    """Return the rows of a CSV file whose header has these columns, perhaps below a title."""
    with reading(path), Location.parse(path).open() as stream:
        text = open_text(stream).read(MAX_CHARACTERS + 1).removeprefix("\ufeff")
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as CSV.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is over the limit of {MAX_CHARACTERS:,} characters. Split it.")
    opening = list(itertools.islice(io.StringIO(text), 10 * TITLE_LINES))
    wanted = [name.strip().lower() for name in columns]
    delimiter, above = find_header(opening, SEPARATORS["csv"], wanted)
    rest = io.StringIO(text)
    title = list(itertools.islice(rest, above))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
    with reading(path):
        lines = [(above + reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    for number, line in enumerate(title, 1):
        if sum(_parse(cell, False) is not None for cell in line.split(delimiter)) >= len(columns):
            raise InputError(
                f"{path}:{number} looks like a run, and is above the column names on line "
                f"{above + 1}. Move it below them, or remove it."
            )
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
        if cells[0].strip().lower().rstrip(":") in ("total", "totals", "sum", "mean", "average"):
            raise InputError(f"{path}:{number} sums up the other rows, and is no run. Remove it.")
        row: TableRow = {}
        for name, cell in itertools.zip_longest(names, cells[: len(names)], fillvalue=""):
            row[name] = cell.strip() if name not in row else None  # Twice, and so ambiguous.
        rows.append(row | {PLACE: f"{path}:{number}"})
    return rows


def select(
    rows: Sequence[TableRow], conditions: Sequence[str], loss: str = "loss"
) -> list[TableRow]:
    kept = list(rows)
    for condition in conditions:
        if not (match := _CONDITION.fullmatch(condition)):
            raise InputError(
                f"--where takes COLUMN=VALUE, or !=, <, <=, > or >=, not {brief(condition)}."
            )
        column, sign, wanted = _column(rows, match[1], "--where"), match[2], match[3].strip()
        if sign in _ORDERINGS:
            bound = count_of(wanted, f"--where {column}{sign}")
            is_loss = "loss" in column or "/" in column or column == loss.strip().lower()
            meets = [_ORDERINGS[sign](value, bound) for value in _numbers(kept, column, is_loss)]
        else:
            meets = [_equal(row.get(column), wanted) == (sign != "!=") for row in kept]
        if not any(meets):
            values = list(dict.fromkeys(str(row.get(column)) for row in kept))[:12]
            raise InputError(
                f"No row has {condition}. Its {column} is one of: {', '.join(values)}."
            )
        kept = list(itertools.compress(kept, meets))
    return kept


def after_decay(rows: Sequence[TableRow]) -> list[TableRow]:
    """Drop the evaluations before each decay, which `launch.py metrics --csv` also writes."""
    flags = FieldType(bool)
    kept = []
    for row in rows:
        text = str(row.get("decayed") or "true")
        word = {"1": "true", "0": "false"}.get(text, text)
        if flags.check(flags.parse(word), f"{row[PLACE]}: decayed"):
            kept.append(row)
    return kept or list(rows)


def points_in(rows: Sequence[TableRow], columns: Mapping[str, str]) -> list[Point]:
    """Return the rows as points. `columns` names the column of each field of a point."""
    values = []
    for field in Point._fields:
        column = _column(rows, columns[field], f"--{field}")
        values.append(_numbers(rows, column, is_small=field == "loss"))
        for row, value in zip(rows, values[-1], strict=True):
            if not 1e-30 < value < 1e30:
                raise InputError(f"{row[PLACE]}: {column} must be a number above 0, not {value:g}.")
    return list(map(Point, *values))


def count_of(text: str, label: str) -> float:
    """Parse a number as it is typed on a command line: 7e9, 7,000,000,000 or 7B."""
    if (value := _parse(text, decimal_comma=False)) is None or value <= 0:
        raise InputError(f"{label} takes a number above 0, such as 7e9 or 7B, not {brief(text)}.")
    return value


def _column(rows: Sequence[TableRow], name: str, flag: str) -> str:
    columns = list(
        dict.fromkeys(column for row in rows for column in row if column not in (PLACE, "facts"))
    )
    if (name := name.strip().lower()) not in columns:
        raise InputError(
            f"There is no column {name!r}. {list_choices(name, columns[:30])} Name it with "
            f"{flag}. In a file, the column names must be in the first {TITLE_LINES} lines."
        )
    return name


def _numbers(rows: Sequence[TableRow], column: str, is_small: bool = False) -> list[float]:
    has_decimal_comma = _has_decimal_comma(rows, column, is_small)
    found = []
    for row in rows:
        cell = row.get(column)
        value = _parse(cell, has_decimal_comma) if isinstance(cell, str) else cell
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


def _has_decimal_comma(rows: Sequence[TableRow], column: str, is_small: bool) -> bool:
    """Decide whether a whole column has decimal commas. No mark groups a small number."""
    evidence: dict[bool | None, TableRow] = {}
    for row in rows:
        if not isinstance(cell := row.get(column), str):
            continue
        for mark, other in (",.", ".,"):
            if mark in cell:
                grouped = rf"[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{other}]\d*)?\s*[kmbt]?"
                if is_small or not re.fullmatch(grouped, cell.lower()):
                    if cell.rfind(mark) > cell.rfind(other):
                        evidence.setdefault(mark == ",", row)
                elif cell.count(mark) > 1 or other in cell:
                    evidence.setdefault(mark == ".", row)
                elif mark == "." and cell[-1].isdecimal():
                    evidence.setdefault(None, row)
    if True in evidence and False in evidence:
        with_comma, with_point = (
            f"{evidence[k][column]} at {evidence[k][PLACE]}" for k in (True, False)
        )
        raise InputError(f"{column} has both {with_comma} and {with_point}. Use one decimal mark.")
    if list(evidence) == [None] and not any("," in str(row.get(column)) for row in rows):
        row = evidence[None]
        if all(len(str(r.get(column)).partition(".")[2]) in (0, 3) for r in rows):
            raise InputError(
                f"{row[PLACE]}: the point in {column} {row[column]} may group thousands, or mark "
                "decimals. Write a count with no marks, and a fraction with a fourth decimal."
            )
    return True in evidence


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
    numbers = [_parse(str(side), decimal_comma=False) for side in (cell, wanted)]
    return str(cell or "").lower() == wanted.lower() or (
        None not in numbers and numbers[0] == numbers[1]
    )

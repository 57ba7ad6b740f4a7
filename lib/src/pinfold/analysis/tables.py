"""Plain-text tables."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

TableRow = dict[str, Any]
"""A row of a table whose columns depend on the data, such as the metrics that runs have logged."""
_NUMBER = re.compile(r"[-+]?\d[\d,.]*(e[-+]?\d+)?([%kMBT]|/[\d,]+)?( ± [\d.]+)?")


def table(rows: Sequence[Mapping[str, str]], align_numbers: bool = True) -> str:
    """Format rows as a table, with numbers aligned right and empty columns left out."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    columns = []
    for name in names:
        cells = [printable(row.get(name, "")) for row in rows]
        if any(cells):
            cells.insert(0, printable(name))
            width = max(map(len, cells))
            numeric = (
                align_numbers
                and name not in ("id", "pin")
                and all(_NUMBER.fullmatch(cell) for cell in cells[1:] if cell)
            )
            columns.append([c.rjust(width) if numeric else c.ljust(width) for c in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def printable(text: str) -> str:
    """Return text with the control characters that a terminal would obey escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int) -> str:
    """Join the first `most` names with commas, and say how many more there are."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")


def short_path(path: str) -> str:
    """Return a path relative to the current folder, if it is inside that folder."""
    return path.removeprefix(os.getcwd().rstrip("/") + "/")


def rounded(count: float) -> str:
    """Format a count with three digits, as in 6.89B."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size * 0.9995 <= count < 1e15:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.3g}"


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Format rows as CSV, with an apostrophe before text that a spreadsheet would evaluate."""

    def inert(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(dict.fromkeys(k for row in rows for k in row)), lineterminator="\n"
    )
    writer.writerow({name: inert(name) for name in writer.fieldnames})
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def as_markdown(rows: Sequence[Mapping[str, object]]) -> str:
    def line(values: Iterable[object]) -> str:
        texts = (
            re.sub(r"[\\`*|<>\[\]~&$]|\b_|_\b", r"\\\g<0>", printable(cell(v))) for v in values
        )
        return f"| {' | '.join(texts)} |\n"

    return line(rows[0]) + "|---" * len(rows[0]) + "|\n" + "".join(line(r.values()) for r in rows)

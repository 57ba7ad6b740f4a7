"""Plain-text tables."""

import os
import re
from collections.abc import Mapping, Sequence

_NUMBER = re.compile(r"-?\d[\d,.]*(e[-+]?\d+)?(%|/[\d,]+)?")


def table(rows: Sequence[Mapping[str, str]], align_numbers: bool = True) -> str:
    """Numbers are aligned right, and a column that is empty in every row is left out."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    columns = []
    for name in names:
        cells = [printable(row.get(name, "")) for row in rows]
        if any(cells):
            width = max(map(len, [name, *cells]))
            numeric = (
                align_numbers
                and name not in ("id", "pin")
                and all(_NUMBER.fullmatch(cell) for cell in cells if cell)
            )
            columns.append([c.rjust(width) if numeric else c.ljust(width) for c in [name, *cells]])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def printable(text: str) -> str:
    """Text from a file, without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def short_path(path: str) -> str:
    """Relative to the current folder, if it is inside it."""
    return path.removeprefix(os.getcwd().rstrip("/") + "/")


def duration(seconds: float) -> str:
    if seconds >= 2 * 86_400:
        return f"{seconds / 86_400:,.1f} days"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"

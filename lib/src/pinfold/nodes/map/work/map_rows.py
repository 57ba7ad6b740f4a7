"""Turning what a map's function returns into JSON lines."""

from collections.abc import Iterable, Iterator
from typing import Any

from pinfold.data.formats.writing import Removals, as_line
from pinfold.spec.errors import InputError, brief


def mapped_lines(returned: Any, removals: list[Removals] | None = None) -> Iterator[bytes]:
    """Yield a line for each row. What a function of the harness has removed goes to `removals`."""
    if not isinstance(returned, Iterable) or isinstance(returned, dict | str):
        raise InputError(f"the function returned {brief(returned)}. Yield each row instead.")

    generator: Any = returned

    def rows() -> Iterator[object]:
        if isinstance(last := (yield from generator), Removals) and removals is not None:
            removals.append(last)

    return map(as_line, rows())

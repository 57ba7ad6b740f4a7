"""The axes of a search. A point on an axis is an index, and index 0 is where the search starts."""

import math
from decimal import Decimal
from typing import Annotated

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Positive, Range

_DIGITS = 12


class _Steps(Spec):
    """Numbers on both sides of a start, without end unless they are given bounds."""

    start: float
    low: float | None = None
    """The lowest value that may be tried."""
    high: float | None = None

    def _check(self) -> None:
        if self.at(0) is None:
            raise InputError(
                f"{type(self).__name__} starts at {self.start:g}, which is outside its bounds. "
                "Give a start between low and high."
            )
        if self._number_at(1) == self._number_at(0):
            raise InputError(
                f"{type(self).__name__} keeps {_DIGITS} digits, and its steps are finer than that."
            )

    def at(self, index: int, whole: bool = False) -> int | float | None:
        """Return the value that lies this many steps from the start, or None past a bound.

        `whole` is for a setting that takes only whole numbers.
        """
        value = self._whole_number_at(index) if whole else self._number_at(index)
        is_low = self.low is not None and value < self.low
        if is_low or (self.high is not None and value > self.high) or not math.isfinite(value):
            return None
        return int(value) if (whole or self._is_whole) and value.is_integer() else value

    def _whole_number_at(self, index: int) -> float:
        """Round each step's value, but move on by at least one, so that no two points are one."""
        value, direction = round(self.start, 0), 1 if index > 0 else -1
        for step in range(direction, index + direction, direction):
            further = max if direction > 0 else min
            value = further(round(self._number_at(step), 0), value + direction)
        return value

    def _number_at(self, index: int) -> float:
        # In decimals, 0.1 + 0.05 is the 0.15 that a person would type, and so gives the same id.
        return float(f"{self._exactly_at(index):.{_DIGITS}g}") + 0.0

    def _exactly_at(self, index: int) -> Decimal:
        raise NotImplementedError

    @property
    def _is_whole(self) -> bool:
        raise NotImplementedError


class Geometric(_Steps):
    """An axis whose neighbouring values differ by a factor, as learning rates do."""

    section = "Geometric"

    start: Positive
    factor: Annotated[float, Range(above=1)] = 2.0

    def _exactly_at(self, index: int) -> Decimal:
        return Decimal(repr(self.start)) * Decimal(repr(self.factor)) ** index

    @property
    def _is_whole(self) -> bool:
        return self.start.is_integer() and self.factor.is_integer()


class Linear(_Steps):
    """An axis whose neighbouring values differ by a step."""

    section = "Linear"

    step: Positive

    def _exactly_at(self, index: int) -> Decimal:
        return Decimal(repr(self.start)) + Decimal(repr(self.step)) * index

    @property
    def _is_whole(self) -> bool:
        return self.start.is_integer() and self.step.is_integer()


Axis = Geometric | Linear | list[object]
"""The values of one setting. A list's have no order, so each is a neighbour of all the others."""

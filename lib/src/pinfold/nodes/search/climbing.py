"""The order in which a search tries the points of its grid. It follows from their losses alone."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

Point = tuple[int, ...]
"""An index on each axis. The search starts where all are 0."""


class Climb:
    """A neighbour search that moves to the best point until none of its neighbours is better.

    It takes up the axes one by one, and settles those that it has before it takes up the next. So
    a search with one more axis at the end begins by replaying the search without it.
    """

    def __init__(self, choices: Sequence[int | None], exists: Callable[[Point], bool]) -> None:
        """Start a search. `choices` has each list's length, and None for an ordered axis."""
        self.losses: dict[Point, float] = {}
        """The loss at each point that was tried, in that order. It is infinite at a bad point."""
        self.path: list[Point] = []
        """The points that were the best after some round."""
        self._choices, self._exists = choices, exists
        self._start: Point = (0,) * len(choices)
        self._open_axes = 1

    @property
    def best(self) -> Point:
        """The point with the lowest loss. Of equal losses, the one that was tried first wins."""
        return self.path[-1] if self.path else self._start

    @property
    def has_winner(self) -> bool:
        return math.isfinite(self.losses.get(self.best, math.inf))

    def record(self, losses: dict[Point, float]) -> None:
        self.losses |= losses
        leader = min([*self.path[-1:], *losses], key=self.losses.__getitem__)
        self.path = self.path or [self._start]
        if leader != self.best:
            self.path.append(leader)

    def next_round(self) -> list[Point]:
        """Return the points to try next, or none once the best has beaten all its neighbours."""
        first = [] if self.losses else [self._start]
        while True:
            # Diagonals are many and seldom better, so they wait until the nearer points have lost.
            for moved in range(1, self._open_axes + 1):
                if untried := self._untried(self._neighbours(moved, self._open_axes)):
                    return first + untried
            if self._open_axes == len(self._choices):
                return first or ([] if self.has_winner else self._further_out())
            self._open_axes += 1

    def neighbours(self) -> list[Point]:
        """Return every point beside the best one, whether or not it exists."""
        axes = len(self._choices)
        return [point for moved in range(1, axes + 1) for point in self._neighbours(moved, axes)]

    def _neighbours(self, moved: int, open_axes: int) -> Iterator[Point]:
        """Yield the points that differ from the best one on exactly `moved` of the open axes."""
        for axes in itertools.combinations(range(open_axes), moved):
            indices = (
                self._beside(axis, index) if axis in axes else [index]
                for axis, index in enumerate(self.best)
            )
            yield from itertools.product(*indices)

    def _beside(self, axis: int, index: int) -> list[int]:
        if (count := self._choices[axis]) is None:
            return [index - 1, index + 1]
        return [other for other in range(count) if other != index]

    def _further_out(self) -> list[Point]:
        """Return the nearest untried points along the ordered axes, when all so far were bad."""
        ordered = [axis for axis, count in enumerate(self._choices) if count is None]
        for distance in itertools.count(2):
            ring = [
                tuple(sign * distance * (axis == moved) for axis in range(len(self._choices)))
                for moved in ordered
                for sign in (-1, 1)
            ]
            if not any(map(self._exists, ring)) or self._untried(ring):
                break
        return self._untried(ring)

    def _untried(self, points: Iterable[Point]) -> list[Point]:
        return [point for point in points if point not in self.losses and self._exists(point)]

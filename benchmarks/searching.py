"""How many runs a search needs, and how long a finished one takes to replay."""

import json
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import surfaces
from benchmarks.small_jobs import importing_levanter, launcher_in
from benchmarks.timing import Measure, take_turns, timed, with_empty_cache
from pinfold.nodes.search.climbing import Climb, Point
from pinfold.tools import uv_or_fail

OPTUNA = "optuna==5.1.0"
_ROUNDS, _RUNS = 5, 200


def runs_needed(scratch: Path) -> Iterator[Measure]:
    """Count the runs that a search takes to reach the best point, beside the grid's and TPE's.

    Each figure is a mean over surfaces. Missing the best point counts as the whole grid.
    """
    peer = str(with_empty_cache(scratch) / "peer")
    uv_or_fail(scratch.parent, "make an environment", "venv", "--python", sys.executable, peer)
    uv_or_fail(scratch.parent, "install Optuna", "pip", "install", "--python", peer, OPTUNA)
    for axes, side in surfaces.SIDES.items():
        grids = [surfaces.surface(axes, number) for number in range(surfaces.SURFACES)]
        reached, ended = zip(*map(_search, grids), strict=True)
        ours = statistics.fmean(runs or side**axes for runs in reached)
        _, printed = timed([f"{peer}/bin/python", "-I", surfaces.__file__, axes], scratch)
        tpe, name = statistics.fmean(json.loads(printed)), f"{axes} axes"
        yield Measure(
            f"{name}, to reach the best point, against the grid", ours, side**axes, "runs", 0.33
        )
        yield Measure(f"{name}, the same against TPE", ours, tpe, "runs", math.inf)
        yield Measure(
            f"{name}, until the search ends", statistics.fmean(ended), side**axes, "runs", math.inf
        )
        found = len(reached) - reached.count(None)
        yield Measure(f"{name}, the best point won", found, len(grids), "surfaces", math.inf)


def _search(grid: surfaces.Surface) -> tuple[int | None, int]:
    """Return the runs up to the end of the round that has the best point, if any, and all runs."""

    def placed(point: Point) -> Point:
        return tuple(index + start for index, start in zip(point, grid.start, strict=True))

    climb = Climb([None] * len(grid.start), lambda point: placed(point) in grid.losses)
    reached = None
    while points := climb.next_round():
        climb.record({point: grid.losses[placed(point)] for point in points})
        if grid.best in map(placed, points):
            reached = len(climb.losses)
    return reached, len(climb.losses)


def replay(scratch: Path) -> Iterator[Measure]:
    """Time the launch of a finished search, in which nearly every run is a round of its own."""
    launch = launcher_in(with_empty_cache(scratch))
    launch("--searched", _RUNS)
    if (stored := len(list(scratch.glob("store-*/*/record.json")))) != _RUNS:
        raise RuntimeError(f"The search has ended after {stored} runs.")
    again, importing = take_turns(
        _ROUNDS,
        lambda: launch("--searched", _RUNS, again=True),
        lambda: importing_levanter(scratch),
    )
    yield Measure(
        "a finished search of 200 runs, against importing train_lm", again, importing, "s", 0.25
    )

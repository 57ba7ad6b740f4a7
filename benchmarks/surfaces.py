"""Noisy loss surfaces over a grid, and Optuna's TPE on them. Optuna's environment runs this file.

Each surface is a tilted bowl. One step from its floor costs 0.02 to 0.08 nats, as a factor of two
in a learning rate does. Two seeds differ by 0.017 nats, and too high a first setting diverges.
"""

import itertools
import json
import math
import random
import sys
from typing import NamedTuple

SIDES = {2: 9, 3: 7}
"""The number of values on each axis, by the number of axes."""
SURFACES = 100
_NOISE = 0.017 / math.sqrt(2)
_STEPS_TO_DIVERGE = 3
_DIVERGED_LOSS = 10.0
"""What TPE is told of a diverged point. It would learn nothing from a failed trial."""

Point = tuple[int, ...]


class Surface(NamedTuple):
    losses: dict[Point, float]
    start: Point
    """A first guess, which is anywhere on the grid."""

    @property
    def best(self) -> Point:
        return min(self.losses, key=self.losses.__getitem__)


def surface(axes: int, number: int) -> Surface:
    draws, side = random.Random(f"{axes} {number}"), SIDES[axes]
    floor = [draws.uniform(1, side - 2) for _ in range(axes)]
    scales = [math.sqrt(draws.uniform(0.02, 0.08)) for _ in range(axes)]
    tilts = {pair: draws.uniform(-0.4, 0.4) for pair in itertools.combinations(range(axes), 2)}
    losses = {}
    for point in itertools.product(range(side), repeat=axes):
        away = [(at - low) * scale for at, low, scale in zip(point, floor, scales, strict=True)]
        bowl = sum(x * x for x in away) + sum(
            2 * t * away[a] * away[b] for (a, b), t in tilts.items()
        )
        diverges = point[0] > floor[0] + _STEPS_TO_DIVERGE
        losses[point] = math.inf if diverges else 3 + bowl + draws.gauss(0, _NOISE)
    return Surface(losses, tuple(draws.randrange(side) for _ in range(axes)))


def _runs_of_tpe(axes: int, number: int) -> int:
    """Return the distinct points that TPE tries, one by one, until it has tried the best."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    grid, names = surface(axes, number), [f"x{axis}" for axis in range(axes)]
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=number))
    study.enqueue_trial(dict(zip(names, grid.start, strict=True)))
    best, tried = grid.best, set()
    for _ in range(2 * len(grid.losses)):
        trial = study.ask()
        tried.add(point := tuple(trial.suggest_int(name, 0, SIDES[axes] - 1) for name in names))
        if point == best:
            return len(tried)
        study.tell(trial, min(grid.losses[point], _DIVERGED_LOSS))
    return len(grid.losses)


if __name__ == "__main__":
    print(json.dumps([_runs_of_tpe(int(sys.argv[1]), number) for number in range(SURFACES)]))

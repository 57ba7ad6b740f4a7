"""What the benchmarks of speed share. They run exp108, on the harness that it pins."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pinfold.project.tools import uv_or_fail

EXPERIMENT = Path(__file__).parents[1] / "experiments/exp108"


class Measure(NamedTuple):
    name: str
    ours: float
    theirs: float
    unit: str
    target: float
    """Of ours over theirs: at most this."""


def uv_run(*command: object) -> str:
    return uv_or_fail(EXPERIMENT, "run the command", "run", *map(str, command))


def seconds(*command: object) -> float:
    started = time.perf_counter()
    uv_run(*command)
    return time.perf_counter() - started


def best_of(rounds: int, *sides: Callable[[], float]) -> list[float]:
    """The sides take turns, so that a busy moment slows all of them."""
    return list(map(min, zip(*([side() for side in sides] for _ in range(rounds)), strict=True)))


def with_empty_cache(folder: Path) -> Path:
    folder.mkdir(parents=True)
    os.environ.update(PINFOLD_CACHE=str(folder / "cache"), MARIN_PREFIX=str(folder / "marin"))
    return folder

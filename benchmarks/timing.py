"""What the benchmarks of speed share. They run exp108, on the harness that it pins."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from pinfold.tools import uv_or_fail

EXPERIMENT = Path(__file__).parents[1] / "experiments/exp108"


Samples = list[float]
"""What each round has measured."""


class Measure(NamedTuple):
    name: str
    ours: float | Samples
    theirs: float | Samples
    unit: str
    target: float
    """The most that our median may be, as a multiple of theirs. Infinity if it is only reported."""


def uv_run(*command: object) -> str:
    return uv_or_fail(EXPERIMENT, "run the command", "run", *map(str, command))


def seconds(*command: object) -> float:
    started = time.perf_counter()
    uv_run(*command)
    return time.perf_counter() - started


def timed(command: Sequence[object], folder: Path) -> tuple[float, str]:
    """Return the seconds that a command takes, and what it prints."""
    os.sync()  # Else one side would wait for the disk to take what the other has written.
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - started, done.stdout


def take_turns(rounds: int, *sides: Callable[[], float]) -> list[Samples]:
    """Measure each side once in every round, so that a busy moment slows all of them."""
    return list(map(list, zip(*([side() for side in sides] for _ in range(rounds)), strict=True)))


def with_empty_cache(folder: Path) -> Path:
    folder.mkdir(parents=True)
    os.environ.update(PINFOLD_CACHE=str(folder / "cache"), MARIN_PREFIX=str(folder / "marin"))
    return folder

"""The system calls that no function's job can do without, and none of its work.

Each job forks a worker, which forks the function's process. The worker flushes a record before the
function and after it, and the function's output between them. There is no planning, claim, guard or
log. The arguments are an empty folder and the number of jobs.
"""

import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path

import pinfold.nodes.function.work.attempt  # noqa: F401  (A fork costs by the size of its process.)
from pinfold.machine import usable_cores
from pinfold.store.location import Location


def _fork(work: Callable[[], object]) -> None:
    if not os.fork():
        work()
        os._exit(0)


def _job(folder: Location) -> None:
    (folder / "record.json").write(b"running")
    with (folder / "out").building() as out:
        _fork(lambda: (out / "line.txt").write_text("1\n"))
        os.wait()
    (folder / "record.json").write(b"done")


def main(store: Path, jobs: int) -> None:
    gc.freeze()
    cores = usable_cores()
    for number in range(jobs + cores):
        if number >= cores:
            os.wait()
        if number < jobs:
            _fork(lambda: _job(Location.parse(store / str(number))))  # noqa: B023


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

"""The launcher and the worker, against bare Levanter."""

import itertools
import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import EXPERIMENT, Measure, seconds, take_turns, uv_run, with_empty_cache
from pinfold.project.reproduce.contracts import launch

SMOKE = ("--scale", "smoke")
ONE = ("--only", "*1e-3")
_STEADY_STEPS = range(10, 45)
"""At the default scale: after warming up, and before the first evaluation."""


def waiting(scratch: Path) -> Iterator[Measure]:
    store = ["--store", str(with_empty_cache(scratch) / "runs")]
    launch(EXPERIMENT, *SMOKE, *store)
    plan, again, importing = take_turns(
        5,
        lambda: seconds("launch.py", "plan", *store),
        lambda: seconds("launch.py", *SMOKE, *store),
        lambda: seconds("python", "-c", "import levanter.main.train_lm"),
    )
    yield Measure("plan, against importing train_lm", plan, importing, "s", 0.10)
    yield Measure("a finished sweep again, against the same", again, importing, "s", 0.20)


def sweep(scratch: Path) -> Iterator[Measure]:
    folders = (with_empty_cache(scratch / str(number)) for number in itertools.count())
    ours, theirs = take_turns(
        3,
        lambda: seconds("launch.py", *SMOKE, "--store", next(folders) / "runs"),
        lambda: sum(seconds(*command) for command in _bare_commands(next(folders), *SMOKE)),
    )
    yield Measure("smoke sweep, against three bare runs", ours, theirs, "s", 0.35)


def step(scratch: Path) -> Iterator[Measure]:
    with_empty_cache(scratch)
    options = (*ONE, "--set", f"train.steps={_STEADY_STEPS.stop}")
    folders = (scratch / str(number) for number in itertools.count())

    def ours() -> float:
        return _steady(list(_step_ends(next(folders), *options)))

    def theirs() -> float:
        (command,) = _bare_commands(next(folders), *options)
        return _steady(json.loads(uv_run(*command).splitlines()[-1]))

    mine, bare = take_turns(3, ours, theirs)
    yield Measure("steady step, against bare Levanter", mine, bare, "s", 1.02)


def resume(scratch: Path) -> Iterator[Measure]:
    def first_step(store: Path, stop_at: int) -> float:
        started = time.perf_counter()
        return min(_step_ends(store, *ONE, "--stop-at", str(stop_at))) - started

    store = with_empty_cache(scratch) / "runs"
    cold, resumed = (first_step(store, stop_at) for stop_at in (2, 4))
    yield Measure("first step after a resume, against a cold start", resumed, cold, "s", 0.60)


def _bare_commands(folder: Path, *options: str) -> Iterator[list[object]]:
    folder.mkdir(exist_ok=True)
    for run in launch(EXPERIMENT, "plan", *options):
        (folder / "spec.json").write_text(json.dumps(run["spec"]))
        script = Path(__file__).with_name("bare_levanter.py")
        yield ["python", "-P", script, folder / "spec.json", folder / run["id"]]


def _step_ends(store: Path, *options: str) -> Iterator[float]:
    """As a user sees them, in the metrics file, so that all work between two steps counts."""

    def steps_logged() -> int:
        return sum(file.read_bytes().count(b"\n") for file in store.glob("*/metrics.jsonl"))

    seen = steps_logged()
    command = ["uv", "run", "--quiet", "launch.py", "--store", str(store), *options]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, cwd=EXPERIMENT, stdout=quiet, stderr=quiet) as launcher:
        while launcher.poll() is None:
            time.sleep(0.02)
            now, count = time.perf_counter(), steps_logged()
            yield from [now] * (count - seen)
            seen = count
    if launcher.returncode:
        raise subprocess.CalledProcessError(launcher.returncode, command)


def _steady(ends: list[float]) -> float:
    return statistics.fmean(ends[step] - ends[step - 1] for step in _STEADY_STEPS[:-1])

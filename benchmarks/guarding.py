"""What the guard adds to a function that opens many files, and to a training step.

These run on the checkout's own harness, since the side without the guard has to take it out.
"""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pinfold as pf
from benchmarks.timing import Measure, take_turns, with_empty_cache
from pinfold.doctor.models import small_run, write_data

_ROOT = Path(__file__).parents[1]
_FILES, _STEPS, _WARMUP_STEPS, _ROUNDS = 100_000, 200, 20, 3
_MODULE = """\
import time


def read_all(out, folder, round=0):
    times = []
    for _ in range(5):
        started = time.perf_counter()
        letters = sum(len(file.read_text()) for file in folder.iterdir())
        times.append(time.perf_counter() - started)
    return {"seconds": min(times), "letters": letters}


def mask(row, rng):
    row.weights[rng.random(len(row.tokens)) < 0.1] = 0
"""
_PLAINLY = """\
import pathlib, sys, mine

print(mine.read_all(None, pathlib.Path(sys.argv[1]))["seconds"])
"""
_WITHOUT_GUARD = """\
import pinfold.nodes.train.work.guarded

pinfold.nodes.train.work.guarded.guard_run = lambda job, scratch: None
"""


def cost(scratch: Path) -> Iterator[Measure]:
    with_empty_cache(scratch)
    for name in ("pyproject.toml", "requirements.lock"):
        shutil.copy(_ROOT / name, scratch)
    (scratch / "mine.py").write_text(_MODULE)
    workspace = pf.Workspace(scratch)
    yield _opening(scratch, workspace)
    yield _step(scratch, workspace)


def _opening(scratch: Path, workspace: pf.Workspace) -> Measure:
    (folder := scratch / "inputs" / "files").mkdir(parents=True)
    for number in range(_FILES):
        (folder / f"{number}.txt").write_text(f"line {number}\n")
    rounds = itertools.count(1)

    def guarded() -> float:
        given = {"inputs": {"folder": str(folder)}, "options": {"round": next(rounds)}}
        node = pf.Artifact(name="read", function="mine:read_all", **given)  # type: ignore[arg-type]
        return float(workspace.run(node)[node]["final"]["seconds"])

    def plain() -> float:
        return float(subprocess.check_output([sys.executable, "-c", _PLAINLY, folder], cwd=scratch))

    times = take_turns(_ROUNDS, guarded, plain)
    return Measure("opening 100,000 files, against plain Python", times[0], times[1], "s", 1.10)


def _step(scratch: Path, workspace: pf.Workspace) -> Measure:
    changes = {"train.steps": _STEPS, "checkpoints.every": None, "data.transform": "mine:mask"}
    run = small_run(scratch, "jax", "cpu", 4).override(changes)
    write_data(scratch, run.train.seq_len // 3)
    (startup := scratch / "startup").mkdir()
    (startup / "sitecustomize.py").write_text(_WITHOUT_GUARD)
    rounds = itertools.count()

    def median_step(is_guarded: bool) -> float:
        with mock.patch.dict(os.environ, {} if is_guarded else {"PYTHONPATH": str(startup)}):
            path = Path(workspace.run(run.replace(suffix=str(next(rounds)))).runs[0]["path"])
        if bool(json.loads((path / "record.json").read_bytes())["guard"]) != is_guarded:
            raise RuntimeError("The guard is not in the state that was to be measured.")
        rows = list(map(json.loads, (path / "metrics.jsonl").read_text().splitlines()))
        return float(statistics.median(r["throughput/step_seconds"] for r in rows[_WARMUP_STEPS:]))

    times = take_turns(_ROUNDS, lambda: median_step(True), lambda: median_step(False))
    return Measure(
        "a step with a transform, against the same unguarded", times[0], times[1], "s", 1.02
    )

"""What a long run pays for its checkpoints, its export and its metrics."""

import functools
import importlib
import json
import os
import random
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.timing import EXPERIMENT, Measure, Samples, take_turns, timed, with_empty_cache
from pinfold.store.location import Location, Remote
from pinfold.store.metrics import MetricsWriter, read_metrics
from pinfold.store.runs import NodeFolder

_STEPS_A_PUBLICATION = 10
"""A step a second."""


def saving(scratch: Path) -> Iterator[Measure]:
    shutil.copytree(EXPERIMENT / "tokenizer", with_empty_cache(scratch) / "tokenizer")
    program = Path(__file__).with_name("save_once.py")
    ours = json.loads(timed([sys.executable, "-P", program, scratch], scratch)[1].splitlines()[-1])
    name = "training held up by a checkpoint, against waiting until it is written"
    yield Measure(name, ours["held_up"], ours["whole"], "s", 0.2)
    print(f"It takes {statistics.median(ours['processor']):.3g} s of a processor.")
    yield Measure(
        "memory added by an export, against the weights",
        ours["export"] / 1e6,
        ours["weights"] / 1e6,
        "MB",
        1.3,
    )


def metrics(scratch: Path) -> Iterator[Measure]:
    """On MinIO, which must be on the PATH."""
    sys.path.append(str(EXPERIMENT.parents[1] / "tests"))
    with (
        importlib.import_module("support.servers").Minio(scratch) as server,
        mock.patch.dict(os.environ, server.environment),
    ):
        long, short = (NodeFolder.open(f"s3://bucket/{name}").metrics for name in ("long", "short"))
        with mock.patch.object(Remote, "write", autospec=True, side_effect=Remote.write) as sent:
            writers = [_written(long, 100_000)]
            count = sum(len(call.args[1]) for call in sent.call_args_list)
        writers.append(_written(short, 10_000))
        yield Measure(
            "reading 100,000 steps of a live run, against 10,000", *_reading(long, short), "s", 11
        )
        for writer in writers:
            writer.complete()
        yield Measure("the same of a finished run", *_reading(long, short), "s", 11)
        size = long.size()
        yield Measure(
            "bytes sent for 100,000 steps, against the file",
            (count + size) / 1e6,
            size / 1e6,
            "MB",
            3,
        )


def _written(file: Location, steps: int) -> MetricsWriter:
    writer, draws = MetricsWriter(file, 0), random.Random(0)
    for step in range(1, steps + 1):
        row = {f"train/{name}": draws.random() for name in ("loss", "grad_norm", "lr")}
        speeds = ("step_seconds", "tokens_per_second", "mfu")
        row |= {f"throughput/{name}": round(draws.random(), 5) for name in speeds}
        writer.append({"step": step, "tokens": step * 2**20} | row)
        if step % _STEPS_A_PUBLICATION == 0:
            writer.publish()
    return writer


def _reading(*files: Location) -> tuple[Samples, Samples]:
    def seconds(file: Location) -> float:
        started = time.perf_counter()
        sum(1 for _ in read_metrics(file))
        return time.perf_counter() - started

    long, short = take_turns(5, *(functools.partial(seconds, file) for file in files))
    return long, short

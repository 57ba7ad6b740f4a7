"""What a corpus's size costs exp108: in files, and in tokens that a worker streams from MinIO."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import corpora
from benchmarks.timing import EXPERIMENT, Measure, seconds, take_turns, with_empty_cache
from pinfold.project.reproduce.contracts import launch
from pinfold.store.location import Location

_ONE = "--only=*1e-3"
_STEPS = 100


def files(scratch: Path) -> Iterator[Measure]:
    with_empty_cache(scratch)
    options, records = [], []
    for count in (20_000, 200):
        (folder := scratch / str(count)).mkdir()
        for number in range(count):
            text = " ".join(f"<p{digit}>" for digit in str(number) * 20)
            (folder / f"{number:05}.jsonl").write_text(json.dumps({"text": text}))
        options.append([*_on(folder, f"{folder}-runs"), "--scale=smoke", "--set=train.epochs=0.1"])
        (run,) = launch(EXPERIMENT, *options[-1], "--stop-at=1")
        records.append(Path(run["path"], "record.json").stat().st_size / 1024)
    for verb in ("plan", "status"):
        many, few = take_turns(
            5, *(functools.partial(seconds, "launch.py", verb, *o) for o in options)
        )
        yield Measure(f"{verb} with 20,000 files, against 200", many, few, "s", 3)
    yield Measure("a record with 20,000 files, against 200", records[0], records[1], "KiB", 3)


def workers(scratch: Path) -> Iterator[Measure]:
    """The smaller corpus fits into what a worker keeps in memory, and the larger does not."""
    with_empty_cache(scratch)
    large, usual = (corpora.contacts(scratch / str(n), range(n)) for n in (100, 10))
    with _minio(scratch / "minio") as store:
        for corpus in (large, usual):
            launch(EXPERIMENT, "prepare", *_on(corpus, store))
        peaks = [_peaks(scratch / f"node-{one.name}", _on(one, store)) for one in (large, usual)]
        for what, ours, theirs in zip(("memory", "disk"), *peaks, strict=True):
            yield Measure(
                f"a worker's peak {what} at ten times the corpus", ours, theirs, "MiB", 1.2
            )
        sides = (functools.partial(_step, _on(large, one)) for one in (store, f"{scratch}/runs"))
        streamed, local = take_turns(3, *sides)
        yield Measure("a step that streams from MinIO, against a disk", streamed, local, "s", 1.02)


def _on(corpus: Path, store: str) -> list[str]:
    return [_ONE, f"--set=data.train={corpus}", "--set=data.train.column=text", f"--store={store}"]


def _step(options: list[str]) -> float:
    (run,) = launch(
        EXPERIMENT, "benchmark", *options, "--set=train.steps=1000", f"--steps={_STEPS}"
    )
    return float(run["step_seconds"])


def _peaks(node: Path, options: list[str]) -> tuple[float, float]:
    """In MiB: the worker's memory, and an empty cache and temporary folder that it fills."""
    with_empty_cache(node)
    memory = disk = 0
    with ThreadPoolExecutor(1) as pool, _variables(TMPDIR=str(node)):
        running = pool.submit(launch, EXPERIMENT, *options, f"--set=train.steps={_STEPS}")
        while not running.done():
            with contextlib.suppress(psutil.Error, FileNotFoundError):
                for process in psutil.Process().children(recursive=True):
                    if "pinfold.worker" in process.cmdline():
                        memory = max(memory, process.memory_info().rss)
                        disk = max(disk, Location.parse(node).size())
            time.sleep(0.2)
    running.result()
    return memory / 2**20, disk / 2**20


@contextlib.contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name)
        os.environ.update({name: before[name] for name in values.keys() & before.keys()})


@contextlib.contextmanager
def _minio(folder: Path) -> Iterator[str]:
    """It must be on the PATH, and shares the cores with the run."""
    (folder / "data/bucket").mkdir(parents=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = ["minio", "server", "--quiet", "data", "--address", f"127.0.0.1:{address[1]}"]
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder), **quiet}
    keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "minioadmin")
    with (
        subprocess.Popen(command, cwd=folder, env=variables) as server,
        _variables(AWS_ENDPOINT_URL=f"http://127.0.0.1:{address[1]}", **keys),
    ):
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionError), socket.create_connection(address):
                    break
                time.sleep(0.1)
            yield "s3://bucket/runs"
        finally:
            server.kill()

"""From files to shards: 100 million tokens in 100 files, hashing and imports included."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from benchmarks import corpora
from benchmarks.timing import Measure

_WITH_DATATROVES_READER = ("uv", "run", "--quiet", "--with", "orjson", "python")


class _Result(NamedTuple):
    seconds: float
    ids: str


def prose(scratch: Path) -> Iterator[Measure]:
    names = ["tokenizer.json", "tokenizer_config.json", "config.json"]
    gpt2 = snapshot_download("openai-community/gpt2", allow_patterns=names)
    corpus, cores = corpora.prose(scratch / "all", range(100)), len(os.sched_getaffinity(0))
    few = corpora.prose(scratch / "few", range(2 * cores))

    def datatrove(files: Path, workers: int) -> _Result:
        return _once(scratch / "theirs", "datatrove", files, gpt2, workers, _WITH_DATATROVES_READER)

    ours = _once(scratch / "ours", "ours", corpus, gpt2, cores)
    theirs = datatrove(corpus, min((1, cores), key=lambda n: datatrove(few, n).seconds))
    yield _compared("GPT-2's tokenizer, against datatrove", ours, theirs, 0.25)
    two, one = (
        _once(scratch / str(n), "ours", corpus, gpt2, n, ("taskset", "-c", cpus, sys.executable))
        for n, cpus in ((2, "0,1"), (1, "0"))
    )
    yield _compared("two workers, against one", two, one, 1 / 1.8)
    added = _once(scratch / "ours", "ours", corpora.prose(corpus, range(100, 101)), gpt2, cores)
    yield Measure("one file added, against all 100", added.seconds, ours.seconds, "s", 0.03)


def _compared(name: str, ours: _Result, theirs: _Result, target: float) -> Measure:
    if ours.ids != theirs.ids:
        raise RuntimeError(f"{name}: the ids differ: {ours.ids} and {theirs.ids}.")
    tokens = int(ours.ids.split()[0])
    return Measure(f"{name}, {tokens:,} tokens", ours.seconds, theirs.seconds, "s", target)


def _once(
    cache: Path,
    side: str,
    corpus: Path,
    tokenizer: Path | str,
    workers: int,
    python: Sequence[str] = (sys.executable,),
) -> _Result:
    cache.mkdir(exist_ok=True)
    program = Path(__file__).with_name("tokenize_once.py")
    command = [*python, "-P", *map(str, (program, side, corpus, tokenizer, workers))]
    done = subprocess.run(
        command, env=os.environ | {"PINFOLD_CACHE": str(cache)}, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    seconds, ids = done.stdout.splitlines()[-1].split(maxsplit=1)
    return _Result(float(seconds), ids)

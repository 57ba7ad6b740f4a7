"""One side of a benchmark: `SIDE CORPUS TOKENIZER WORKERS`. It prints its time and its ids."""

import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

Ids = Callable[[], Iterable[Any]]
"""Reads them back, once the clock has stopped."""


def ours(corpus: str, tokenizer: str, workers: int) -> Ids:
    from pinfold.data.shards import shelf as shards
    from pinfold.data.sources.files import content_digest
    from pinfold.data.tokens import token_shards
    from pinfold.data.tokens.corpus import TokenCache, tokenize
    from pinfold.data.tokens.tokenizer import Tokenizer
    from pinfold.spec.sources import Source

    # A shard for each pair of prose files, so that no repeated passage finds its words looked up.
    shards._SHARDS_FOR_EACH_WORKER, token_shards.LEAST_BYTES = 10**6, 11_000_000
    source, cache = Source(path=corpus), TokenCache(workers=workers)
    made = tokenize(source, content_digest(source), Tokenizer.load(tokenizer), cache)
    return lambda: made.read(0, made.tokens)


def datatrove(corpus: str, tokenizer: str, workers: int) -> Ids:
    """With no shuffle. One worker has the library's threads, and several have one each."""
    os.environ["TOKENIZERS_PARALLELISM"] = str(workers == 1).lower()
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    out, files = tempfile.mkdtemp(dir=os.environ["PINFOLD_CACHE"]), len(os.listdir(corpus))
    options = {"eos_token": "<|endoftext|>", "shuffle_documents": False, "batch_size": 1000}
    steps = [JsonlReader(corpus), DocumentTokenizer(out, f"{tokenizer}/tokenizer.json", **options)]
    LocalPipelineExecutor(steps, workers, workers, f"{out}/logs", start_method="fork").run()

    def read() -> Iterable[Any]:
        """Its tasks take the files in turn."""
        lines = [len(file.read_bytes().splitlines()) for file in sorted(Path(corpus).iterdir())]
        made = [np.fromfile(file, "<u2") for file in sorted(Path(out).glob("*.ds"))]
        ends = [np.fromfile(file, "<u8") for file in sorted(Path(out).glob("*.ds.index"))]
        for number in range(files):
            task, before = number % workers, sum(lines[number % workers : number : workers])
            start = ends[task][before - 1] if before else 0
            yield made[task][start : ends[task][before + lines[number] - 1]]

    return read


if __name__ == "__main__":
    side, corpus, tokenizer, workers = sys.argv[1:]
    started = time.perf_counter()
    ids = globals()[side](corpus, tokenizer, int(workers))
    seconds, hasher, count = time.perf_counter() - started, hashlib.sha256(), 0
    for chunk in ids():
        hasher.update(chunk.astype("<u4"))
        count += len(chunk)
    print(seconds, count, hasher.hexdigest())

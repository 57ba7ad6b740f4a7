"""What checksums cost one run of exp108, and a corpus."""

import gzip
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.timing import EXPERIMENT, Measure, with_empty_cache
from pinfold.analysis.faults import Inspection
from pinfold.data.batching.packing import pack
from pinfold.data.batching.rows import read_rows
from pinfold.data.shards.blocks import add_checksums, is_whole
from pinfold.data.sources.files import content_digest
from pinfold.data.tokens.corpus import tokenize
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.project.reproduce.contracts import launch
from pinfold.spec.sources import Source
from pinfold.store.location import Location
from pinfold.store.runs import Store


def _timed[T](action: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    return action(), time.perf_counter() - started


def cost(scratch: Path) -> Iterator[Measure]:
    with_empty_cache(scratch)
    options = ["--only=*1e-3", f"--store={scratch}/runs"]
    spec = launch(EXPERIMENT, "plan", *options)[0]["spec"]
    corpus = scratch / "corpus.jsonl"
    corpus.write_bytes(gzip.decompress(Path(spec["data"]["train"]["path"]).read_bytes()) * 10)
    source = Source(path=str(corpus), column=spec["data"]["train"]["column"])
    tokenizer, sha256 = Tokenizer.load(spec["data"]["tokenizer"]), content_digest(source)
    tokens, tokenizing = _timed(lambda: tokenize(source, sha256, tokenizer))
    file = scratch / "tokens"
    file.write_bytes(b"".join(ids.tobytes() for ids in tokens.read(0, tokens.tokens)))
    checking = _timed(lambda: add_checksums(file))[1]
    checking += _timed(lambda: is_whole(Location.parse(file)))[1]
    yield Measure("tokens' checksums, taken and checked", checking, tokenizing, "s", 0.05)

    (run,), training = _timed(lambda: launch(EXPERIMENT, *options))
    packing = pack(tokens, spec["train"]["seq_len"], spec["data"]["packing"])
    rows = [n % packing.rows for n in range(run["steps"] * spec["train"]["batch_size"])]
    _, reading = _timed(lambda: [read_rows(packing, [row], 0) for row in rows])
    _, verifying = _timed(lambda: Inspection().store(Store.open(f"{scratch}/runs")))
    yield Measure(
        "a run's rows and files, read and checked", reading + verifying, training, "s", 0.02
    )

"""Removing near-duplicates from 100 files, beside datatrove's MinHash with the same bands.

Each side is timed from its command to its output. The copies are planted, so recall is known.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpora
from benchmarks.timing import Measure, timed, with_empty_cache

_ROOT = Path(__file__).parents[1]
_LAUNCH = """\
import pinfold as pf

pf.launch(lambda scale: [pf.Deduplicate(name="unique", source="../corpus")])
"""
_WITH_DATATROVES_HASH = ("uv", "run", "--quiet", "--with", "orjson", "--with", "xxhash<4", "python")
_RECALL_MARGIN = 0.02
"""Other hash functions find other copies. This is three standard errors of the difference."""


def remove(scratch: Path) -> Iterator[Measure]:
    corpus = corpora.with_copies(scratch / "corpus", range(100))
    planted = _ids_in(corpus)
    experiment = with_empty_cache(scratch / "experiment")
    (experiment / "launch.py").write_text(_LAUNCH)
    for name in ("pyproject.toml", "requirements.lock"):
        shutil.copy(_ROOT / name, experiment)
    launch = [sys.executable, "launch.py", "--json"]
    # A user plans first, and that reads the harness's modules once for all later launches.
    timed([sys.executable, "launch.py", "plan"], experiment)
    ours, said = timed(launch, experiment)
    our_recall = _recall(planted, _ids_in(Path(json.loads(said)["artifacts"][0]["path"])))
    program, cores = Path(__file__).with_name("datatrove_minhash.py"), len(os.sched_getaffinity(0))
    timed([*_WITH_DATATROVES_HASH, "-c", "import datatrove.pipeline.dedup.minhash"], _ROOT)
    command = [*_WITH_DATATROVES_HASH, "-P", program, corpus, scratch / "theirs", cores]
    theirs, _ = timed(command, _ROOT)
    their_recall = _recall(planted, _ids_in(scratch / "theirs/out"))
    if our_recall < their_recall - _RECALL_MARGIN:
        raise RuntimeError(f"Our recall is {our_recall:.3f}, and datatrove's {their_recall:.3f}.")
    name = (
        f"near-duplicates at a recall of {our_recall:.3f}, against datatrove's {their_recall:.3f}"
    )
    yield Measure(name, ours, theirs, "s", 1 / 3)
    corpora.with_copies(corpus, range(100, 101))
    yield Measure("one file added, against all 100", timed(launch, experiment)[0], ours, "s", 0.1)


def _ids_in(folder: Path) -> list[str]:
    lines = (line for file in folder.glob("*.jsonl") for line in file.read_bytes().splitlines())
    return [json.loads(line)["id"] for line in lines]


def _recall(planted: list[str], kept: list[str]) -> float:
    """Return the share of copies that went. Either of a pair may stay, and nothing else may go."""
    originals = {name.removesuffix("-copy") for name in planted}
    if {name.removesuffix("-copy") for name in kept} != originals:
        raise RuntimeError("A document that has no copy was removed.")
    return (len(planted) - len(kept)) / (len(planted) - len(originals))

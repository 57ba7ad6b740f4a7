"""Removing near-duplicates, with datatrove's MinHash: signatures, a merge by band, and clusters."""

import functools
import itertools
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tokenizers  # noqa: F401  (datatrove needs it, and does not say so)
from datatrove.data import Document
from datatrove.pipeline.dedup import minhash

from pinfold.data.files import DataFile, files_of, relative_names
from pinfold.data.parts import Part
from pinfold.data.readers import read_documents, read_rows, text_in
from pinfold.data.writing import (
    REMOVED,
    SAMPLE_CHARACTERS,
    SAMPLE_ROWS,
    as_line,
    output_names,
    sample_lines,
)
from pinfold.machine import usable_cores
from pinfold.spec.corpus import Deduplicate
from pinfold.work.corpus.words import HASHING, NORMALIZING, Words

_MOST_GROUPS = 200
"""The merge has a file open for each."""
Address = tuple[int, int]
"""A group of files, and the number of a document in it."""


def deduplicate(out: Path, settings: Deduplicate) -> dict[str, int]:
    files = files_of(settings.source)
    names = relative_names(files)
    size = -(-len(files) // _MOST_GROUPS)
    groups = list(itertools.batched(zip(files, names, output_names(names), strict=True), size))
    ranks, bands = range(len(groups)), range(settings.bands)
    cores = settings.resources.cpus or min(2, usable_cores())
    with (
        tempfile.TemporaryDirectory(prefix="pinfold-") as work,
        # A fork would inherit the connections to an object store.
        ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool,
    ):
        own = [[Part(file).to_list() for file, _, _ in group] for group in groups]
        list(pool.map(functools.partial(_sign, settings, work), ranks, own))
        list(pool.map(functools.partial(_match, settings, work), bands))
        firsts = _firsts(settings, work)
    return _write(out, settings, groups, firsts)


def _config(settings: Deduplicate) -> minhash.MinhashConfig:
    sizes = (settings.shingle_words, settings.bands, settings.hashes_per_band)
    return minhash.MinhashConfig(*sizes, norm_config=NORMALIZING, hash_config=HASHING)


def _sign(settings: Deduplicate, work: str, rank: int, parts: Sequence[list[object]]) -> None:
    documents = (
        Document(text, "")
        for part in map(Part.from_list, parts)
        for _, text in read_documents(part, settings.source)
    )
    words = Words(settings.shingle_words)
    minhash.MinhashDedupSignature(f"{work}/signed", _config(settings), words).run(documents, rank)


def _match(settings: Deduplicate, work: str, band: int) -> None:
    step = minhash.MinhashDedupBuckets(
        f"{work}/signed", f"{work}/pairs", config=_config(settings), lines_to_buffer=1000
    )
    step.run(None, band, settings.bands)


def _firsts(settings: Deduplicate, work: str) -> dict[Address, Address]:
    """For each document that is to go, the first of its cluster. datatrove would keep any one."""
    step = minhash.MinhashDedupCluster(
        f"{work}/pairs", f"{work}/clusters", _config(settings), save_cluster_id=True
    )
    step.run()
    kept: dict[int, Address] = {}
    firsts = {}
    for file in sorted(Path(work).glob("clusters/*.clusters")):
        for document, cluster in np.fromfile(file, "<u4").reshape(-1, 2).tolist():
            address = (int(file.stem), document)
            if (first := kept.setdefault(cluster, address)) != address:
                firsts[address] = first
    return firsts


def _write(
    out: Path,
    settings: Deduplicate,
    groups: Sequence[Sequence[tuple[DataFile, str, str]]],
    firsts: dict[Address, Address],
) -> dict[str, int]:
    sampled = dict(itertools.islice(firsts.items(), SAMPLE_ROWS))
    wanted, shown, read = {*sampled, *sampled.values()}, {}, 0
    for rank, group in enumerate(groups):
        numbers: Iterator[int] = itertools.count()
        for file, name, target in group:
            (out / target).parent.mkdir(parents=True, exist_ok=True)
            with (out / target).open("wb") as kept:
                for line, row in read_rows(Part(file), settings.source):
                    address, read = (rank, next(numbers)), read + 1
                    if address not in firsts:
                        kept.write(as_line(row))
                    if address in wanted:
                        text = text_in(row, settings.source.column)[:SAMPLE_CHARACTERS]
                        shown[address] = {"file": name, "line": line, "text": text}
    sample = sample_lines(shown[one] | {"kept": shown[first]} for one, first in sampled.items())
    (out / REMOVED).write_bytes(sample)
    print(f"A sample of what was removed:\n{sample.decode()}", file=sys.stderr)
    return {"rows_read": read, "rows": read - len(firsts), "removed": len(firsts)}

"""The teacher's likeliest tokens at each place of a corpus, computed once for a whole sweep."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import Address, documents_in, read_addresses
from pinfold.data.shards.blocks import ArrayFile
from pinfold.data.shards.cached import build_once
from pinfold.data.tokens.questions import Option
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.distill.spec import Distill
from pinfold.objectives.tokenwise import Learner
from pinfold.store.location import Location

_WORTH_CACHING = 0.5
"""A run that sees a smaller share of the corpus has the teacher score only that, as it goes."""
_CHUNK_TOKENS = 2**14
"""About how many tokens a rank scores at a time. Rounding depends on this, and not on the ranks."""
_log = logging.getLogger(__name__)


class TeacherTargets:
    def __init__(self, run: Run, learner: Learner) -> None:
        self._run, self._learner = run, learner
        self._count = min(cast(Distill, run.distill).top_k, run.model.vocab_size)
        self._folders: dict[str, Location] = {}

    def of(self, data: Prepared, addresses: Sequence[Address]) -> tuple[list[Option], Any, Any]:
        """Return the documents in some rows, and the teacher's log-probabilities and ids."""
        rows = {split: packed.rows for split, packed in data.packed.items() if is_trained_on(split)}
        seen = self._run.train.total_steps * self._run.train.batch_size
        if seen < _WORTH_CACHING * sum(rows.values()):
            parts = [part[1:] for part in self._scored(data, addresses, is_shared=True)]
        else:
            if not self._folders:
                self._folders = {split: self._cached(data, split) for split in rows}
                self._learner.teacher.close()
            parts = list(map(self._read, addresses))
        log_probs, ids = map(np.concatenate, zip(*parts, strict=True))
        return list(itertools.chain(*_documents(data, addresses))), log_probs, ids

    def _read(self, address: Address) -> tuple[Any, Any]:
        folder, count = self._folders[address[0]], self._count
        first, end = ArrayFile(folder / "starts", "<i8").read(address[1], 2).tolist()
        log_probs, ids = (
            ArrayFile(folder / name, dtype).read(first * count, (end - first) * count)
            for name, dtype in (("log_probs", "<f4"), ("ids", "<i4"))
        )
        return log_probs.reshape(-1, count), ids.reshape(-1, count)

    def _cached(self, data: Prepared, split: str) -> Location:
        """Return the folder with a split's targets, which all ranks compute if it is missing.

        Rank 0 alone holds the cache's lock, and tells the other ranks whether to join in.
        """
        learner, run, packed = self._learner, self._run, data.packed[split]
        addresses = [(split, row) for row in range(packed.rows)]
        inputs = [data.inputs.get(name) for name in ("teacher", "lock", "harness", "drift")]
        rows = [[folder.name for folder in packed.folders], packed.rows, packed.seq_len]
        rows += [run.data.packing, run.objective_settings.row_settings]
        key = ["teacher", rows, inputs, self._count, run.model.vocab_size, learner.teacher.rounding]
        built = []

        def build(folder: Path, is_shared: bool) -> dict[str, int]:
            _log.info("Computing the teacher's likeliest tokens in %d rows", packed.rows)
            if is_shared:
                built.append(learner.gather(True))
            counts = [0]
            with (folder / "log_probs").open("wb") as values, (folder / "ids").open("wb") as ids:
                for in_rows, log_probs, likeliest in self._scored(data, addresses, is_shared):
                    counts += in_rows
                    values.write(log_probs.astype("<f4").tobytes())
                    ids.write(likeliest.astype("<i4").tobytes())
            np.cumsum(counts).astype("<i8").tofile(folder / "starts")
            return {"rows": packed.rows}

        if learner.rank == 0:
            folder, _ = build_once("references", key, functools.partial(build, is_shared=True))
            if not built:
                _log.info("The teacher's likeliest tokens in %d rows are in the cache", packed.rows)
                learner.gather(False)
        elif learner.gather(False)[0]:
            for _ in self._scored(data, addresses, is_shared=True):
                pass
        learner.gather(None)  # The others now find rank 0's work, through the store's cache.
        if learner.rank:
            folder, _ = build_once("references", key, functools.partial(build, is_shared=False))
        return folder

    def _scored(
        self, data: Prepared, addresses: Sequence[Address], is_shared: bool
    ) -> Iterator[tuple[list[int], Any, Any]]:
        """Yield chunks of rows in order: each row's number of targets, log-probabilities and ids.

        With `is_shared`, the ranks take turns at the chunks.
        """
        learner = self._learner
        rank, ranks = (learner.rank, learner.ranks) if is_shared else (0, 1)
        chunks = itertools.batched(addresses, max(1, _CHUNK_TOKENS // self._run.train.seq_len))
        for turn in itertools.batched(chunks, ranks):
            rows = _documents(data, turn[rank] if rank < len(turn) else ())
            counts = [sum(int(document.scored.sum()) for document in row) for row in rows]
            own = (counts, *learner.teacher.likeliest(list(itertools.chain(*rows)), self._count))
            yield from learner.gather(own) if is_shared else [own]


def _documents(data: Prepared, addresses: Sequence[Address]) -> list[list[Option]]:
    """Return each row's documents, without those that have nothing to predict."""
    rows = read_addresses(data.packed, addresses, pad_id=0)
    return [[document for document in documents_in(row) if document.scored.any()] for row in rows]

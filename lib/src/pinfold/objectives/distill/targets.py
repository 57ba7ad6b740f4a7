"""The teacher's likeliest tokens at each place of a corpus, computed once for a whole sweep."""

import itertools
import logging
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import Address, documents_in, read_addresses
from pinfold.data.shards.blocks import ArrayFile
from pinfold.data.shards.cached import build_once
from pinfold.data.tokens.questions import Option
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.distill.spec import Distill
from pinfold.objectives.spec import is_worth_caching
from pinfold.objectives.tokenwise import Learner
from pinfold.store.location import Location

_CHUNK_TOKENS = 2**14
"""About how many tokens a rank scores at a time. Rounding depends on this, and not on the ranks."""
_BLOCK_TOKENS, _MOST_BLOCKS = 2**18, 256
"""A block of rows is one entry of the cache, and is the most work that an interruption loses."""
_log = logging.getLogger(__name__)


class TeacherTargets:
    def __init__(self, run: Run, learner: Learner) -> None:
        self._run, self._learner = run, learner
        self._count = min(cast(Distill, run.distill).top_k, Tokenizer.of(run.data).size)
        self._blocks: dict[Address, Location] = {}
        """The folder of each block that has been opened, by the address of its first row."""
        self._is_filled = False

    def of(self, data: Prepared, addresses: Sequence[Address]) -> tuple[list[Option], Any, Any]:
        """Return the documents in some rows, and the teacher's log-probabilities and ids."""
        run, learner = self._run, self._learner
        documents = list(itertools.chain(*_documents(data, addresses)))
        if run.benchmark:  # A benchmark times steps that look their targets up; any values will do.
            shape = (sum(document.scored.sum() for document in documents), self._count)
            return documents, np.full(shape, -10, np.float32), np.zeros(shape, np.int32)
        rows = {split: packed.rows for split, packed in data.packed.items() if is_trained_on(split)}
        if not is_worth_caching(run.train.total_steps * run.train.batch_size, sum(rows.values())):
            own = np.array_split(np.arange(len(documents)), learner.ranks)[learner.rank].tolist()
            scored = learner.teacher.likeliest([documents[number] for number in own], self._count)
            parts = learner.gather(scored)
        else:
            if not self._is_filled:
                self._fill_cache(data, rows)
            parts = [self._read(data, address) for address in addresses]
        log_probs, ids = map(np.concatenate, zip(*parts, strict=True))
        return documents, log_probs, ids

    def _fill_cache(self, data: Prepared, rows: dict[str, int]) -> None:
        """Have the ranks take turns at the blocks. They find each other's through the store."""
        learner = self._learner
        firsts = [
            (split, row)
            for split, count in rows.items()
            for row in range(0, count, self._block_rows(count))
        ]
        # Each run has its own order, so that runs which start together share the work.
        random.Random(str(learner.folder)).shuffle(firsts)
        for turn in itertools.batched(firsts, learner.ranks):
            if learner.rank < len(turn):
                self._block(data, turn[learner.rank])
            learner.gather(None)  # At every turn, so that no rank waits long enough to time out.
        learner.teacher.close()
        self._is_filled = True

    def _block_rows(self, rows: int) -> int:
        return max(_BLOCK_TOKENS // self._run.train.seq_len, -(-rows // _MOST_BLOCKS))

    def _read(self, data: Prepared, address: Address) -> tuple[Any, Any]:
        (split, row), count = address, self._count
        place = row % self._block_rows(data.packed[split].rows)
        folder = self._block(data, (split, row - place))
        first, end = ArrayFile(folder / "starts", "<i8").read(place, 2).tolist()
        log_probs, ids = (
            ArrayFile(folder / name, dtype).read(first * count, (end - first) * count)
            for name, dtype in (("log_probs", "<f4"), ("ids", "<i4"))
        )
        return log_probs.reshape(-1, count), ids.reshape(-1, count)

    def _block(self, data: Prepared, first: Address) -> Location:
        """Return the folder of the block that starts at a row, and compute it if it is missing."""
        if first in self._blocks:
            return self._blocks[first]
        run, teacher, (split, start) = self._run, self._learner.teacher, first
        packed = data.packed[split]
        end = min(packed.rows, start + self._block_rows(packed.rows))

        def build(folder: Path) -> dict[str, int]:
            _log.info("Computing the teacher's likeliest tokens in rows %d to %d", start + 1, end)
            counts, size = [0], max(1, _CHUNK_TOKENS // packed.seq_len)
            with (folder / "log_probs").open("wb") as values, (folder / "ids").open("wb") as ids:
                for chunk in itertools.batched(range(start, end), size):
                    rows = _documents(data, [(split, row) for row in chunk])
                    counts += [sum(int(document.scored.sum()) for document in row) for row in rows]
                    scored = teacher.likeliest(list(itertools.chain(*rows)), self._count)
                    values.write(scored[0].astype("<f4").tobytes())
                    ids.write(scored[1].astype("<i4").tobytes())
            np.cumsum(counts).astype("<i8").tofile(folder / "starts")
            return {"rows": end - start}

        inputs = [data.inputs.get(name) for name in ("teacher", "lock", "harness", "drift")]
        packing = [
            packed.rows,
            packed.seq_len,
            run.data.packing,
            run.objective_settings.row_settings,
        ]
        corpus = [folder.name for folder in packed.folders]
        key = ["teacher", corpus, packing, start, inputs, self._count, teacher.rounding]
        self._blocks[first], _ = build_once("references", key, build)
        return self._blocks[first]


def _documents(data: Prepared, addresses: Sequence[Address]) -> list[list[Option]]:
    """Return each row's documents, without those that have nothing to predict."""
    rows = read_addresses(data.packed, addresses, pad_id=0)
    return [[document for document in documents_in(row) if document.scored.any()] for row in rows]

"""One rank's microbatches, through torch's loader. The rows and their order are Levanter's too."""

import functools
import signal
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from pinfold.data.prepare import Prepared
from pinfold.data.raw import open_examples
from pinfold.data.rows import Address, Order, read_rows, reading_ahead, spread_rows
from pinfold.data.tokenizer import Tokenizer
from pinfold.spec.run import Run
from pinfold.spec.task import Example, Task
from pinfold.store.outages import patient_s3fs
from pinfold.worker.stopping import SIGNALS

Batch = dict[str, Any]


class _Examples:
    """By split and row. Each of the loader's processes opens the sources for itself."""

    def __init__(self, run: Run, task: Task, data: Prepared) -> None:
        self._run, self._task, self._texts = run, task, data.texts
        self._opened: dict[str, Sequence[Example]] = {}

    def __getitem__(self, address: Address) -> Example:
        split, number = address
        if split in self._texts:
            (row,) = read_rows(self._texts[split], [number], self._pad_id)
            weights = row.targets().astype(np.float32)
            return {
                "tokens": row.tokens.astype(np.int64),
                "segments": row.segments,
                "weights": weights,
            }
        with patient_s3fs(self._run.data.sources[split].path):
            if split not in self._opened:
                self._opened[split] = open_examples(self._run, self._task, split)
            return self._opened[split][number]

    @functools.cached_property
    def _pad_id(self) -> int:
        return Tokenizer.load(self._run.data.tokenizer).pad_id


class Batches:
    def __init__(self, run: Run, task: Task, rank: int, ranks: int, pinned: bool) -> None:
        self._run, self._task, self._pinned = run, task, pinned
        self._rank, self._ranks = rank, ranks
        self._share = run.train.batch_size // ranks
        self.microbatch = run.execution.microbatch or self._share
        self.accumulation = self._share // self.microbatch

    def places(self, step: int) -> range:
        """Where in the whole run each of this rank's microbatches of a step starts."""
        first = (step - 1) * self._run.train.batch_size + self._rank * self._share
        return range(first, first + self._share, self.microbatch)

    def training(self, data: Prepared, steps: Iterable[int]) -> Iterator[Batch]:
        order = Order(self._run, {name: split.rows for name, split in data.splits.items()})
        addresses = (
            [order.at(start + slot) for slot in range(self.microbatch)]
            for step in steps
            for start in self.places(step)
        )
        return self._load(data, addresses, self._run.execution.loader_workers)

    def validation(self, data: Prepared, split: str) -> Iterator[tuple[Batch, bool]]:
        """With whether each counts: every rank must call a sharded model equally often."""
        rows = [(split, n) for n in spread_rows(data.splits[split].rows, self._run.train.eval_rows)]
        size, first = self.microbatch, self.microbatch * self._rank
        own = [
            rows[at + first : at + first + size] for at in range(0, len(rows), size * self._ranks)
        ]
        batches = self._load(data, [part or rows[:1] for part in own], workers=0)
        return zip(batches, map(bool, own), strict=True)

    def _load(
        self, data: Prepared, addresses: Iterable[list[Address]], workers: int
    ) -> Iterator[Batch]:
        loader = DataLoader(
            _Examples(self._run, self._task, data),
            # The loader's own processes read ahead, if it has any.
            batch_sampler=addresses if workers else reading_ahead(data.texts, addresses),
            num_workers=workers,
            pin_memory=self._pinned,
            worker_init_fn=_outlast_signals,
            # A fork would inherit the locks of the worker's threads, and of fsspec's.
            multiprocessing_context="spawn" if workers else None,
        )
        batches: Iterator[Batch] = iter(loader)
        return batches


def weight_of(batch: Batch) -> float:
    """What a batch's sums are divided by: its weights, or else its number of examples."""
    return float(batch["weights"].sum() if "weights" in batch else len(next(iter(batch.values()))))


def _outlast_signals(worker: int) -> None:
    """A scheduler signals every process of a job, and the step in progress still needs these."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)

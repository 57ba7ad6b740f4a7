"""One rank's microbatches, through torch's loader. The rows and their order are Levanter's too."""

import functools
import signal
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.raw import open_examples
from pinfold.data.batching.rows import (
    PADDING_SEGMENT,
    Order,
    Row,
    joined,
    read_rows,
    reading_ahead,
    spread_rows,
)
from pinfold.data.batching.transforms import RowTransform
from pinfold.data.tokens.questions import Option
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.nodes.train.spec.run import Run
from pinfold.nodes.train.spec.task import Example, Torch
from pinfold.objectives.base import TokenObjective, objective_of
from pinfold.store.outages import riding_out
from pinfold.store.s3 import configure_fsspec
from pinfold.worker.stopping import SIGNALS

Batch = dict[str, Any]
_Key = tuple[str, int, int | None]
"""An example's split and row number, and in training also its place in the run."""


class _Examples:
    """A run's examples, by split and row. Each loader process opens the sources for itself."""

    def __init__(self, run: Run, data: Prepared) -> None:
        self._run, self._texts = run, data.packed
        self._opened: dict[str, Sequence[Example]] = {}

    def __getitem__(self, key: _Key) -> Example:
        split, number, place = key
        if split in self._texts:
            (row,) = read_rows(self._texts[split], [number], self._pad_id)
            return _example(row if place is None else self._transform(row, place))
        with riding_out():  # A loader's process does not inherit the worker's patience.
            if split not in self._opened:
                if self._run.data.sources[split].path.startswith("s3://"):
                    configure_fsspec()
                task = cast(Torch, self._run.torch).load()
                self._opened[split] = open_examples(self._run, task, split)
            return self._opened[split][number]

    @functools.cached_property
    def _transform(self) -> RowTransform:
        return cast(TokenObjective, objective_of(self._run)).transform

    @functools.cached_property
    def _pad_id(self) -> int:
        return Tokenizer.of(self._run.data).pad_id


class Batches:
    def __init__(self, run: Run, rank: int, ranks: int, pinned: bool) -> None:
        self._run, self._pinned = run, pinned
        self._rank, self._ranks = rank, ranks
        self._share = run.train.batch_size // ranks
        self.microbatch = run.execution.microbatch or self._share
        self.accumulation = self._share // self.microbatch

    def places(self, step: int) -> range:
        """Return where in the whole run each of this rank's microbatches of a step starts."""
        first = (step - 1) * self._run.train.batch_size + self._rank * self._share
        return range(first, first + self._share, self.microbatch)

    def training(self, data: Prepared, steps: Iterable[int]) -> Iterator[Batch]:
        order = Order(self._run, {name: split.rows for name, split in data.splits.items()})
        addresses = (
            [(*order.at(place), place) for place in range(start, start + self.microbatch)]
            for step in steps
            for start in self.places(step)
        )
        return self._load(data, addresses, self._run.execution.loader_workers)

    def validation(self, data: Prepared, split: str) -> Iterator[tuple[Batch, bool]]:
        """Return this rank's validation batches, each with whether it counts.

        Some are only filler, because every rank must call a sharded model equally often.
        """
        numbers = spread_rows(data.splits[split].rows, self._run.train.eval_rows)
        rows: list[_Key] = [(split, number, None) for number in numbers]
        size, first = self.microbatch, self.microbatch * self._rank
        parts = [
            rows[at + first : at + first + size] for at in range(0, len(rows), size * self._ranks)
        ]
        batches = self._load(data, [part or rows[:1] for part in parts], workers=0)
        return zip(batches, map(bool, parts), strict=True)

    def _load(
        self, data: Prepared, addresses: Iterable[list[Any]], workers: int
    ) -> Iterator[Batch]:
        loader = DataLoader(
            _Examples(self._run, data),
            # The loader's own processes read ahead, if it has any.
            batch_sampler=addresses if workers else reading_ahead(data.packed, addresses),
            num_workers=workers,
            pin_memory=self._pinned,
            worker_init_fn=_outlast_signals,
            # A fork would inherit the locks of the worker's threads, and of fsspec's.
            multiprocessing_context="spawn" if workers else None,
        )
        batches: Iterator[Batch] = iter(loader)
        return batches


def one_a_row(documents: Sequence[Option]) -> Batch:
    length = max(len(option.tokens) for option in documents)
    return dict(default_collate([_example(joined([option], length, 0)) for option in documents]))


def unpacked(batch: Batch) -> list[Batch]:
    """Split a packed batch into batches with one document a row, none larger than the original."""
    documents = []
    for row, segments in enumerate(batch["segments"]):
        numbers, lengths = segments.unique_consecutive(return_counts=True)
        parts = (batch[name][row].split(lengths.tolist()) for name in ("tokens", "weights"))
        documents += [
            document for n, *document in zip(numbers, *parts, strict=True) if n != PADDING_SEGMENT
        ]
    documents.sort(key=lambda document: -len(document[0]))
    pieces = []
    while documents:
        count = batch["tokens"].numel() // len(documents[0][0])
        (tokens, weights), documents = zip(*documents[:count], strict=True), documents[count:]
        segments = [torch.zeros_like(ids) for ids in tokens]
        pieces.append(
            {
                "tokens": pad_sequence(tokens, batch_first=True),
                "segments": pad_sequence(segments, batch_first=True, padding_value=PADDING_SEGMENT),
                "weights": pad_sequence(weights, batch_first=True),
            }
        )
    return pieces or [batch]


def _example(row: Row) -> Example:
    tokens = row.tokens.astype(np.int64)
    return {"tokens": tokens, "segments": row.segments, "weights": row.loss_weights()}


def weight_of(batch: Batch) -> float:
    """Return what a batch's sums are divided by: its total weight, or its number of examples."""
    return float(batch["weights"].sum() if "weights" in batch else len(next(iter(batch.values()))))


def _outlast_signals(worker: int) -> None:
    """Make a loader process ignore stop signals, since the step in progress still needs it.

    A scheduler signals every process of a job.
    """
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)

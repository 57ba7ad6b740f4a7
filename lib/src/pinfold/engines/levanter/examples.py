"""Packed rows as the data sets that Levanter's loader reads."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import haliax as hax
import numpy as np
from levanter.data.dataset import AsyncDataset
from levanter.layers.attention import AttentionMask
from levanter.models.lm_model import LmExample

from pinfold.data.batching.packing import Packing
from pinfold.data.batching.rows import (
    Address,
    Order,
    Packed,
    Row,
    count_targets,
    read_addresses,
    read_rows,
    spread_rows,
)
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.base import TokenObjective, objective_of


class TrainingExamples(AsyncDataset):
    """Every batch of a run, end to end.

    Levanter averages the microbatches' losses, which would give a microbatch with few targets as
    much say as one with many. So each row's weights are divided by the mean number of targets in
    the rows of its whole batch: any average of equal parts is then the mean over all targets.
    """

    def __init__(self, run: Run, texts: Mapping[str, Packed], pad_id: int) -> None:
        super().__init__()
        self._train = run.train
        self._texts = texts
        self._order = Order(run, {split: packing.rows for split, packing in texts.items()})
        self._pad_id = pad_id
        self._transform = cast(TokenObjective, objective_of(run)).transform
        self._is_plain = (
            run.objective_settings.layout == "rows" and not self._transform.changes_rows
        )

    def is_finite(self) -> bool:
        return True

    async def async_len(self) -> int:
        return self._train.total_steps * self._train.batch_size

    async def get_batch(self, indices: Sequence[int]) -> list[LmExample]:
        size = self._train.batch_size
        examples: list[LmExample] = []
        for batch, group in itertools.groupby(indices, lambda index: index // size):
            addresses = [self._order.at(batch * size + slot) for slot in range(size)]
            slots = [index % size for index in group]
            if self._is_plain:
                rows = read_addresses(self._texts, [addresses[n] for n in slots], self._pad_id)
                total: float = self._count_targets(addresses)
            else:
                every = self.rows_of(batch)
                rows = [every[slot] for slot in slots]
                total = math.fsum(row.loss_weights().sum() for row in every)
            for row in rows:
                weights = row.loss_weights(self._train.count_padding)
                examples.append(_example(row, weights * np.float64(size / (total or 1))))
        return examples

    def rows_of(self, batch: int) -> list[Row]:
        """Return all the rows of a batch, including those that belong to other hosts."""
        places = range(batch * self._train.batch_size, (batch + 1) * self._train.batch_size)
        rows = read_addresses(self._texts, list(map(self._order.at, places)), self._pad_id)
        return list(map(self._transform, rows, places))

    def _count_targets(self, addresses: Sequence[Address]) -> int:
        if self._train.count_padding:
            return len(addresses) * (self._train.seq_len - 1)
        return count_targets(cast(Mapping[str, Packing], self._texts), addresses)


class ValidationExamples(AsyncDataset):
    """Validation rows, with a weight of 1 on each target.

    The loader fills up the last batch with rows of zeros.
    """

    def __init__(self, run: Run, packing: Packed, pad_id: int) -> None:
        super().__init__()
        self._numbers = spread_rows(packing.rows, run.train.eval_rows)
        self._packing = packing
        self._pad_id = pad_id

    def is_finite(self) -> bool:
        return True

    async def async_len(self) -> int:
        return len(self._numbers)

    async def get_batch(self, indices: Sequence[int]) -> list[LmExample]:
        rows = read_rows(self._packing, [self._numbers[i] for i in indices], self._pad_id)
        return [_example(row, row.targets()) for row in rows]


def _example(row: Row, weights: Any) -> LmExample:
    position = (hax.Axis("position", len(row.tokens)),)
    return LmExample(
        tokens=hax.NamedArray(row.tokens, position),
        loss_weight=hax.NamedArray(weights.astype(np.float32), position),
        attn_mask=AttentionMask.causal().with_segment_ids(hax.NamedArray(row.segments, position)),
    )

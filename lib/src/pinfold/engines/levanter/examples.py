"""Packed rows as the data sets that Levanter's loader reads."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import haliax as hax
import numpy as np
from levanter.data.dataset import AsyncDataset
from levanter.layers.attention import AttentionMask
from levanter.models.lm_model import LmExample

from pinfold.data.packing import Packing
from pinfold.data.rows import (
    Address,
    Order,
    Row,
    count_targets,
    read_addresses,
    read_rows,
    spread_rows,
)
from pinfold.spec.run import Run


class TrainingExamples(AsyncDataset):
    """Every batch of a run, end to end.

    Levanter averages the microbatches' losses, which would give a microbatch with few targets as
    much say as one with many. So each row's weights are divided by the mean number of targets in
    the rows of its whole batch: any average of equal parts is then the mean over all targets.
    """

    def __init__(self, run: Run, texts: Mapping[str, Packing], pad_id: int) -> None:
        super().__init__()
        self._train = run.train
        self._texts = texts
        self._order = Order(run, {split: packing.rows for split, packing in texts.items()})
        self._pad_id = pad_id

    def is_finite(self) -> bool:
        return True

    async def async_len(self) -> int:
        return self._train.total_steps * self._train.batch_size

    async def get_batch(self, indices: Sequence[int]) -> list[LmExample]:
        size = self._train.batch_size
        examples: list[LmExample] = []
        for batch, group in itertools.groupby(indices, lambda index: index // size):
            addresses = [self._order.at(batch * size + slot) for slot in range(size)]
            own = [addresses[index % size] for index in group]
            share = size / max(1, self._count_targets(addresses))
            rows = read_addresses(self._texts, own, self._pad_id)
            examples += (_example(r, r.targets(self._train.count_padding) * share) for r in rows)
        return examples

    def _count_targets(self, addresses: Sequence[Address]) -> int:
        if self._train.count_padding:
            return len(addresses) * (self._train.seq_len - 1)
        return count_targets(self._texts, addresses)


class ValidationExamples(AsyncDataset):
    """Weights of one on the targets. The loader fills up the last batch with rows of zeros."""

    def __init__(self, run: Run, packing: Packing, pad_id: int) -> None:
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

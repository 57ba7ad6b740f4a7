"""Packed rows as the data sets that Levanter's loader reads."""

import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import haliax as hax
import numpy as np
from levanter.data.dataset import AsyncDataset
from levanter.layers.attention import AttentionMask
from levanter.models.lm_model import LmExample

from pinfold.data.packing import Packing
from pinfold.data.rows import Row, read_rows, row_at, source_at, spread_rows
from pinfold.spec.data import is_trained_on
from pinfold.spec.run import Run


class TrainingExamples(AsyncDataset):  # type: ignore[misc]
    """Every batch of a run, end to end.

    Levanter averages the microbatches' losses, which would give a microbatch with few targets as
    much say as one with many. So each row's weights are divided by the mean number of targets in
    the rows of its whole batch: any average of equal parts is then the mean over all targets.
    """

    def __init__(self, run: Run, texts: Mapping[str, Packing], pad_id: int) -> None:
        super().__init__()
        self._train = run.train
        self._seed = run.data.seed or 0
        sources = {s: one for s, one in run.data.sources.items() if is_trained_on(s)}
        self._packings = [texts[split] for split in sources]
        self._weights = [Fraction(str(source.weight or 1)) for source in sources.values()]
        self._pad_id = pad_id

    def is_finite(self) -> bool:
        return True

    async def async_len(self) -> int:
        return self._train.total_steps * self._train.batch_size

    async def get_batch(self, indices: Sequence[int]) -> list[LmExample]:
        size = self._train.batch_size
        examples: list[LmExample] = []
        for batch, group in itertools.groupby(indices, lambda index: index // size):
            rows = [self._row(batch * size + slot) for slot in range(size)]
            targets = np.stack([row.targets(self._train.count_padding) for row in rows])
            weights = targets * (size / max(1, int(targets.sum())))
            examples += (_example(rows[index % size], weights[index % size]) for index in group)
        return examples

    def _row(self, place: int) -> Row:
        source, earlier = source_at(self._weights, place)
        packing = self._packings[source]
        return read_rows(packing, [row_at(packing.rows, self._seed, earlier)], self._pad_id)[0]


class ValidationExamples(AsyncDataset):  # type: ignore[misc]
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

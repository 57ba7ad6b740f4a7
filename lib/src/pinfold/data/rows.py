"""Reading packed rows, and the order in which training sees them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pinfold.data.cached import read_array
from pinfold.data.packing import Packing
from pinfold.data.tokens import TOKEN_TYPE

PADDING_SEGMENT = -1


@dataclass(frozen=True)
class Row:
    tokens: NDArray[np.int32]
    segments: NDArray[np.int32]
    """Which document of the row each token is from. Attention stays within one."""

    def targets(self, count_padding: bool = False) -> NDArray[np.bool_]:
        """The positions whose next token counts in the loss."""
        inside = (self.segments[1:] == self.segments[:-1]) & (self.segments[1:] != PADDING_SEGMENT)
        return np.append(inside | count_padding, False)


def read_rows(packing: Packing, numbers: Sequence[int], pad_id: int) -> list[Row]:
    rows = []
    with (
        (packing.folder / "offsets").open("rb") as offsets,
        (packing.folder / "pieces").open("rb") as pieces,
        (packing.corpus.folder / "tokens").open("rb") as corpus,
    ):
        for number in numbers:
            first, end = read_array(offsets, "<i8", number, 2).tolist()
            tokens = np.full(packing.seq_len, pad_id, np.int32)
            segments = np.full(packing.seq_len, PADDING_SEGMENT, np.int32)
            at = 0
            spans = read_array(pieces, "<i8", 2 * first, 2 * (end - first)).reshape(-1, 2).tolist()
            for segment, (start, length) in enumerate(spans):
                tokens[at : at + length] = read_array(corpus, TOKEN_TYPE, start, length)
                segments[at : at + length] = segment
                at += length
            rows.append(Row(tokens, segments))
    return rows


def batch_rows(rows: int, batch_size: int, seed: int, batch: int) -> list[int]:
    """The rows of one batch. Each epoch visits every row once, in an order of its own.

    This depends on nothing but its arguments, so a resumed run needs no saved position, and sees
    the same batches on any number of devices.
    """
    places = (divmod(batch * batch_size + slot, rows) for slot in range(batch_size))
    return [int(_epoch_order(rows, seed, epoch)[index]) for epoch, index in places]


def spread_rows(rows: int, limit: int | None) -> list[int]:
    """At most `limit` rows, evenly spaced: packing sorts rows, so the first few are not typical."""
    count = min(rows, limit or rows)
    return [index * rows // count for index in range(count)]


@functools.lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(rows)

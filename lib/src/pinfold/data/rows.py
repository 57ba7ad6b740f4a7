"""Reading packed rows, and the order in which training sees them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from pinfold.data.blocks import ArrayFile
from pinfold.data.packing import Packing
from pinfold.data.tokens import TOKEN_TYPE
from pinfold.spec.data import is_trained_on
from pinfold.spec.run import Run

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
        ArrayFile(packing.folder / "offsets", "<i8") as offsets,
        ArrayFile(packing.folder / "pieces", "<i8") as pieces,
        ArrayFile(packing.corpus.folder / "tokens", TOKEN_TYPE) as corpus,
    ):
        for number in numbers:
            first, end = offsets.read(number, 2).tolist()
            tokens = np.full(packing.seq_len, pad_id, np.int32)
            segments = np.full(packing.seq_len, PADDING_SEGMENT, np.int32)
            at = 0
            spans = pieces.read(2 * first, 2 * (end - first)).reshape(-1, 2).tolist()
            for segment, (start, length) in enumerate(spans):
                tokens[at : at + length] = corpus.read(start, length)
                segments[at : at + length] = segment
                at += length
            rows.append(Row(tokens, segments))
    return rows


def batch_rows(rows: int, batch_size: int, seed: int, batch: int) -> list[int]:
    """The rows of one batch. Each epoch visits every row once, in an order of its own.

    This depends on nothing but its arguments, so a resumed run needs no saved position, and sees
    the same batches on any number of devices.
    """
    return [row_at(rows, seed, batch * batch_size + slot) for slot in range(batch_size)]


def row_at(rows: int, seed: int, place: int) -> int:
    epoch, index = divmod(place, rows)
    return int(_epoch_order(rows, seed, epoch)[index])


def source_at(weights: Sequence[Fraction], place: int) -> tuple[int, int]:
    """Which source of a mixture fills a place in the run, and how many places it has filled before.

    Each source in turn takes its share of the places that are left, evenly spaced. So any stretch
    of the run has the mixture's proportions, to within a few rows.
    """
    rest = sum(weights)
    for source, weight in enumerate(weights[:-1]):
        taken = place * weight // rest
        if (place + 1) * weight // rest > taken:
            return source, taken
        place, rest = place - taken, rest - weight
    return len(weights) - 1, place


class Order:
    """Which row of which source fills each place in a run."""

    def __init__(self, run: Run, rows: Mapping[str, int]) -> None:
        sources = {s: one for s, one in run.data.sources.items() if is_trained_on(s)}
        self._splits = [(split, rows[split]) for split in sources]
        self._weights = [Fraction(str(source.weight or 1)) for source in sources.values()]
        self._seed = run.data.seed or 0

    def at(self, place: int) -> tuple[str, int]:
        source, earlier = source_at(self._weights, place)
        split, rows = self._splits[source]
        return split, row_at(rows, self._seed, earlier)


def spread_rows(rows: int, limit: int | None) -> list[int]:
    """At most `limit` rows, evenly spaced: packing sorts rows, so the first few are not typical."""
    count = min(rows, limit or rows)
    return [index * rows // count for index in range(count)]


@functools.lru_cache(maxsize=128)
def _epoch_order(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(rows)

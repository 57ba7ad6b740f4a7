"""Reading packed rows, and the order in which training sees them."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfold.data.batching.packing import Packing
from pinfold.data.batching.transcripts import Transcripts
from pinfold.data.shards.blocks import ArrayFile
from pinfold.data.tokens.questions import Option
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.nodes.train.spec.run import Run

PADDING_SEGMENT = -1
Address = tuple[str, int]
"""A split, and a row of it."""
Packed = Packing | Transcripts
_FETCHERS, _ROWS_AHEAD = 16, 32


@dataclass(frozen=True)
class Row:
    tokens: NDArray[np.int32]
    segments: NDArray[np.int32]
    """Which document of the row each token is from. Attention stays within one."""
    weights: NDArray[np.float32] | None = None
    """How much each position's next token counts. None weights all alike within documents."""

    def loss_weights(self, count_padding: bool = False) -> NDArray[np.float32]:
        if self.weights is None:
            return self.targets(count_padding).astype(np.float32)
        return self.weights

    def targets(self, count_padding: bool = False) -> NDArray[np.bool_]:
        """Return a mask of the positions whose next token counts in the loss."""
        if self.weights is not None:
            return self.weights > 0
        inside = (self.segments[1:] == self.segments[:-1]) & (self.segments[1:] != PADDING_SEGMENT)
        return np.append(inside | count_padding, False)


def read_rows(packing: Packed, numbers: Sequence[int], pad_id: int) -> list[Row]:
    return _each([packing], lambda number: _read_row(packing, number, pad_id), numbers)


def read_addresses(
    texts: Mapping[str, Packed], addresses: Sequence[Address], pad_id: int
) -> list[Row]:
    return _each(texts.values(), lambda at: _read_row(texts[at[0]], at[1], pad_id), addresses)


def count_targets(texts: Mapping[str, Packing], addresses: Sequence[Address]) -> int:
    """Return how many tokens these rows predict, without reading the tokens."""
    rows = _each(texts.values(), lambda at: _pieces(texts[at[0]], at[1]), addresses)
    return sum(length - 1 for pieces in rows for _, length in pieces)


def reading_ahead[A: tuple[Any, ...]](
    texts: Mapping[str, Packed], batches: Iterable[list[A]]
) -> Iterator[list[A]]:
    """Yield the batches, each after its rows have been prefetched from the store and cached.

    Each item of a batch starts with a row's address.
    """
    if _are_local(texts.values()):
        yield from batches
        return
    ahead: deque[tuple[list[A], list[Future[Row]]]] = deque()
    for batch in batches:
        ahead.append((batch, [_fetchers().submit(_read_row, texts[s], n, 0) for s, n, *_ in batch]))
        if len(ahead) > 1 and len(ahead) * len(batch) > _ROWS_AHEAD:
            wait(ahead[0][1])
            yield ahead.popleft()[0]
    yield from (batch for batch, _ in ahead)


def joined(documents: Sequence[Option], length: int, pad_id: int) -> Row:
    """Join documents into one padded row that scores only the tokens that they mark."""
    tokens = np.full(length, pad_id, np.int32)
    segments = np.full(length, PADDING_SEGMENT, np.int32)
    weights, at = np.zeros(length, np.float32), 0
    for segment, document in enumerate(documents):
        end = at + len(document.tokens)
        tokens[at:end], segments[at:end] = document.tokens, segment
        weights[at : end - 1], at = document.scored[1:], end
    return Row(tokens, segments, weights)


def documents_in(row: Row) -> Iterator[Option]:
    """Yield a row's documents, each with the tokens that the row scores. This undoes `joined`."""
    scored = np.roll(row.targets(), 1)
    for segment in range(row.segments.max() + 1):
        in_segment = row.segments == segment
        yield Option(row.tokens[in_segment], scored[in_segment])


def _read_row(packing: Packed, number: int, pad_id: int) -> Row:
    if isinstance(packing, Transcripts):
        return joined(packing.in_row(number), packing.seq_len, pad_id)
    tokens = np.full(packing.seq_len, pad_id, np.int32)
    segments = np.full(packing.seq_len, PADDING_SEGMENT, np.int32)
    at = 0
    for segment, (start, length) in enumerate(_pieces(packing, number)):
        segments[at : at + length] = segment
        for ids in packing.corpus.read(start, length):
            tokens[at : at + len(ids)] = ids
            at += len(ids)
    return Row(tokens, segments)


def _pieces(packing: Packing, number: int) -> list[list[int]]:
    offsets, pieces = (
        ArrayFile(packing.folder / name, "<i8", packing.corpus.is_small)
        for name in ("offsets", "pieces")
    )
    first, end = offsets.read(number, 2).tolist()
    return list(pieces.read(2 * first, 2 * (end - first)).reshape(-1, 2).tolist())


def _each[A, R](packings: Iterable[Packed], read: Callable[[A], R], items: Sequence[A]) -> list[R]:
    """Read each item, in threads if the data is remote: a request mostly waits."""
    return list((map if _are_local(packings) else _fetchers().map)(read, items))


def _are_local(packings: Iterable[Packed]) -> bool:
    return not any(packing.folders[0].fs for packing in packings)


@functools.cache
def _fetchers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_FETCHERS, "fetch")


def batch_rows(rows: int, batch_size: int, seed: int, batch: int) -> list[int]:
    """Return the rows of one batch. Each epoch visits every row once, in an order of its own.

    This depends on nothing but its arguments, so a resumed run needs no saved position, and sees
    the same batches on any number of devices.
    """
    return [row_at(rows, seed, batch * batch_size + slot) for slot in range(batch_size)]


def row_at(rows: int, seed: int, place: int) -> int:
    epoch, index = divmod(place, rows)
    return int(_epoch_order(rows, seed, epoch)[index])


def source_at(weights: Sequence[Fraction], place: int) -> tuple[int, int]:
    """Return which source of a mixture fills a place in the run, and how many it filled before.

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
        sources = {
            split: source for split, source in run.data.sources.items() if is_trained_on(split)
        }
        self._splits = [(split, rows[split]) for split in sources]
        self._weights = [Fraction(str(source.weight or 1)) for source in sources.values()]
        self._seed = run.data.seed or 0

    def at(self, place: int) -> Address:
        source, earlier = source_at(self._weights, place)
        split, rows = self._splits[source]
        return split, row_at(rows, self._seed, earlier)


def spread_rows(rows: int, limit: int | None) -> list[int]:
    """Return at most `limit` rows, evenly spaced: packing sorts rows, so the first are atypical."""
    count = min(rows, limit or rows)
    return [index * rows // count for index in range(count)]


@functools.lru_cache(maxsize=128)
def _epoch_order(rows: int, seed: int, epoch: int) -> NDArray[np.unsignedinteger]:
    order = np.arange(rows, dtype=np.min_scalar_type(rows))
    np.random.default_rng([seed, epoch]).shuffle(order)
    return order

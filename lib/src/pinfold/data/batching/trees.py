"""Laying questions out in rows, so that the tokens that options open with are computed once.

A row is a prefix tree, written depth first. A token sees itself and its ancestors: the earlier
tokens whose subtree has not yet ended. So both replies of a pair share their prompt, and all
pairs in a row share the system prompt.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pinfold.data.tokens.questions import Option, Question

_GROWTH = 1.5
"""The ratio between row sizes. Each size is compiled anew, so there must be few."""


class Tree(NamedTuple):
    tokens: Any
    positions: Any
    ends: Any
    """For each token, the index after its last descendant."""
    sources: Any
    """For each scored token, the index of the token that predicts it."""
    targets: Any
    owners: Any
    """For each scored token, which of the row's options it is from; -1 in padding."""


@dataclass(frozen=True)
class Pass:
    """What the devices take at once: a row for each."""

    trees: list[Tree]
    members: list[list[int]]
    """For each row, the numbers of its questions."""

    @property
    def size(self) -> tuple[int, int]:
        return max(len(t.tokens) for t in self.trees), max(len(t.targets) for t in self.trees)

    def padded(self, tokens: int, targets: int) -> Tree:
        """Pad the trees, and stack each field into one array. A padding token sees only itself."""
        blanks = [np.zeros(tokens), np.zeros(tokens), np.arange(1, tokens + 1)]
        blanks += [np.zeros(targets), np.zeros(targets), np.full(targets, -1)]
        arrays = [np.tile(blank.astype(np.int32), (len(self.trees), 1)) for blank in blanks]
        for row, tree in enumerate(self.trees):
            for array, values in zip(arrays, tree, strict=True):
                array[row, : len(values)] = values
        return Tree(*arrays)


@dataclass(frozen=True)
class TreeLayout:
    devices: int
    row_tokens: int
    """The limit on a row's tokens, which is passed only for a single question that needs it."""
    row_questions: int
    shares: bool
    """Whether options share prefixes. If the kernel cannot, each option is a plain document."""

    def passes(self, questions: Sequence[Question]) -> list[Pass]:
        rows = self._balance(questions)
        trees = [grow([o for n in row for o in questions[n].options], self.shares) for row in rows]
        spans = (slice(at, at + self.devices) for at in range(0, len(rows), self.devices))
        return [Pass(trees[span], rows[span]) for span in spans]

    def _balance(self, questions: Sequence[Question]) -> list[list[int]]:
        """Spread questions over the fewest rows that hold them: largest first, to the emptiest."""
        common = _shared([o for q in questions for o in q.options]) if self.shares else 0
        sizes = [len(grow(q.options, self.shares).tokens) - common for q in questions]
        room = max(1, self.row_tokens - common, *sizes)
        least = max(sum(sizes) / room, len(sizes) / self.row_questions)
        for passes in itertools.count(math.ceil(least / self.devices)):
            rows: list[list[int]] = [[] for _ in range(passes * self.devices)]
            open_rows = [(0, row) for row in range(len(rows))]
            for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
                filled, row = heapq.heappop(open_rows)
                if filled + sizes[number] > room:
                    break
                rows[row].append(number)
                if len(rows[row]) < self.row_questions:
                    heapq.heappush(open_rows, (filled + sizes[number], row))
            else:
                break
        return rows


def grow(options: Sequence[Option], shares: bool) -> Tree:
    inputs = [option.tokens[:-1] for option in options]  # A last token predicts nothing.
    tokens, positions, ends = (np.zeros(sum(map(len, inputs)), np.int32) for _ in range(3))
    sources = [np.zeros(0, int)] * len(options)
    path, count = np.zeros(0, int), 0
    for number in sorted(range(len(options)), key=lambda number: inputs[number].tobytes()):
        ids = inputs[number]
        kept = common_length(tokens[path], ids) if shares else 0
        new = np.arange(count, count + len(ids) - kept)
        tokens[new], positions[new] = ids[kept:], np.arange(kept, len(ids))
        path, count = np.concatenate([path[:kept], new]), count + len(new)
        ends[path] = count
        sources[number] = path[options[number].scored[1:]]
    targets = [option.tokens[option.scored] for option in options]
    owners = np.repeat(np.arange(len(options)), list(map(len, targets)))
    starts, wanted = (np.concatenate([np.zeros(0, int), *parts]) for parts in (sources, targets))
    return Tree(tokens[:count], positions[:count], ends[:count], starts, wanted, owners)


def in_forests(options: Sequence[Option], room: int) -> Iterator[list[int]]:
    """Yield the options' numbers in groups whose tree fits `room` tokens, or of one option."""
    group: list[int] = []
    size = 0
    for number in sorted(range(len(options)), key=lambda n: options[n].tokens[:-1].tobytes()):
        ids = options[number].tokens[:-1]
        size += len(ids) - (common_length(options[group[-1]].tokens[:-1], ids) if group else 0)
        if group and size > room:
            yield group
            group, size = [], len(ids)
        group.append(number)
    yield from filter(None, [group])


def sizer(
    samples: Iterable[Pass], rounded: Callable[[int], int], most: int
) -> Callable[[Pass], Tree]:
    """Return a function that pads a pass to one of a few sizes.

    The largest of the samples sets one of the sizes. Unless a pass needs more, it is padded to at
    most `most` tokens, before rounding.
    """
    tokens, targets = map(max, zip(*(sample.size for sample in samples), strict=True))

    def step_for(ratio: float) -> float:
        return math.pow(_GROWTH, math.ceil(math.log(ratio, _GROWTH)))

    def pad(unpadded: Pass) -> Tree:
        factor = step_for(unpadded.size[0] / tokens)
        factors = factor, max(factor, step_for(unpadded.size[1] / targets))
        length, scored = (
            max(needed, min(most, math.ceil(usual * scale)))
            for needed, usual, scale in zip(unpadded.size, (tokens, targets), factors, strict=True)
        )
        return unpadded.padded(rounded(length), scored)

    return pad


def _shared(options: Sequence[Option]) -> int:
    return min(common_length(options[0].tokens[:-1], option.tokens[:-1]) for option in options)


def common_length(a: Any, b: Any) -> int:
    length = min(len(a), len(b))
    return int(np.argmax(np.append(a[:length] != b[:length], True)))

"""Writing many texts at once on a paged key-value cache, for any engine.

Every step has one of two fixed shapes, and a token's place in its page follows from its own text
alone. So a text's bits do not depend on its neighbours. The samples of a prompt share its pages.
"""

import collections
import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from pinfold.inference.choosing import Arrays, extend
from pinfold.inference.generation import Generation
from pinfold.inference.sizing import PAGE, Sizing
from pinfold.spec.errors import InputError

_LEAST_PAGES = 16
_NEVER = np.iinfo(np.int32).max


class Places(NamedTuple):
    """What each place in the cache holds, as pages by `PAGE`.

    The first page takes the padding's keys, and no token sees it.
    """

    positions: Any
    """The position of the place's token in its text."""
    orders: Any
    """The token's rank in the causal order. When writing, that is its position."""
    ends: Any
    """A token sees a place in its pages if its own order is from `orders` up to before this."""


class Step(NamedTuple):
    """Rows of tokens for one pass through the model. Padding is all zeros."""

    tokens: Any
    positions: Any
    orders: Any
    places: Any
    """Where in the cache each token's key and value go."""
    pages: Any
    """The pages that any token of each row sees."""


Row = tuple[Any, Any, Any, Any, Any]
"""One row of a `Step`, with a value for each of its fields."""


class PagedModel(Protocol):
    arrays: Arrays
    sizing: Sizing

    def free_bytes(self) -> int | None:
        """Return the memory that the fullest accelerator had left after loading. None on a CPU."""

    def start(self, places: Places) -> None:
        """Take these places, and resize the cache for them. Keys stay if its size does."""

    def read(self, step: Step) -> None:
        """Cache the keys and values of a step's tokens."""

    def predict(self, step: Step) -> Any:
        """Read a step with one token in each row, and return float32 logits on the device."""


@dataclass
class _Prompt:
    """A prompt that is in the cache, but for its last token."""

    pages: list[int]
    readers: int = 0


def write_paged(model: PagedModel, drafts: Sequence[Generation]) -> Iterator[Generation]:
    """Yield each draft once it is done. A waiting one then takes its row and its pages."""
    if not drafts:
        return
    cache = _Cache(model, drafts)
    # The longest go first, so that the last steps are full. A prompt's samples stay together.
    waiting = collections.deque(
        sorted(drafts, key=lambda draft: (-len(draft.prompt) - draft.limit, draft.prompt))
    )
    while waiting or cache.active:
        # Several at once, since a step that reads prompts costs the same when half empty.
        if waiting and 4 * (model.sizing.rows - len(cache.active)) >= model.sizing.rows:
            cache.admit(waiting)
        active = list(cache.active)
        extend(active, model.predict(cache.next_step()), model.arrays)
        for draft in active:
            if draft.is_done:
                cache.release(draft)
                yield draft


class _Cache:
    """Who has which pages of a model's cache."""

    def __init__(self, model: PagedModel, drafts: Sequence[Generation]) -> None:
        self._model, self._sizing = model, model.sizing
        longest = max(len(draft.prompt) + draft.limit for draft in drafts)
        if not (texts := self._sizing.batch(longest, model.free_bytes())):
            raise InputError(
                f"The model leaves no room on its device for a text of {longest:,} tokens. Set "
                'dtype="bfloat16", give it more devices, or lower max_tokens.'
            )
        needs = [_pages_for(len(draft.prompt) - 1) + _pages_for(draft.limit) for draft in drafts]
        self._most_pages = rounded(max(_LEAST_PAGES, *needs))
        wanted = max(_LEAST_PAGES, sum(heapq.nlargest(self._sizing.rows, needs)))
        count = min(rounded(1 + wanted), 1 + texts * (longest // PAGE + 2))
        self._places = Places(*np.zeros((3, count, PAGE), np.int32))
        self._free = list(range(count - 1, 0, -1))
        self._prompts: dict[tuple[int, ...], _Prompt] = {}
        self.active: dict[Generation, tuple[_Prompt, list[int]]] = {}
        """Each draft's prompt, and its own pages, which start at the prompt's last token."""

    def admit(self, waiting: collections.deque[Generation]) -> None:
        """Give pages to the first drafts that fit, and read the prompts that are new."""
        rows: list[Row] = []
        count = len(self.active)
        while waiting and len(self.active) < self._sizing.rows:
            draft, opening = waiting[0], tuple(waiting[0].prompt[:-1])
            self._forget_prompts(but=opening)
            unread = 0 if opening in self._prompts else len(opening)
            if _pages_for(unread) + _pages_for(draft.limit) > len(self._free):
                break
            if opening not in self._prompts:
                self._prompts[opening] = _Prompt(pages := self._allocate(0, len(opening)))
                rows += _reading_rows(opening, pages, self._sizing.reading_shape[1])
            (prompt := self._prompts[opening]).readers += 1
            self.active[waiting.popleft()] = prompt, self._allocate(len(opening), draft.limit)
        if len(self.active) > count:
            self._model.start(self._places)
        for step in in_steps(rows, self._sizing.reading_shape, self._most_pages):
            self._model.read(step)

    def next_step(self) -> Step:
        rows = []
        for draft, (prompt, pages) in self.active.items():
            page, offset = divmod(len(draft.written), PAGE)
            position = [len(draft.prompt) + len(draft.written) - 1]
            token, seen = (draft.written or draft.prompt)[-1:], prompt.pages + pages[: page + 1]
            rows.append((token, position, position, [pages[page] * PAGE + offset], seen))
        return next(in_steps(rows, (self._sizing.rows, 1), self._most_pages))

    def release(self, draft: Generation) -> None:
        prompt, pages = self.active.pop(draft)
        prompt.readers -= 1
        self._free += pages

    def _forget_prompts(self, but: tuple[int, ...]) -> None:
        for opening, prompt in list(self._prompts.items()):
            if not prompt.readers and opening != but:
                self._free += self._prompts.pop(opening).pages

    def _allocate(self, start: int, length: int) -> list[int]:
        """Return free pages for this many tokens from a position on."""
        pages = [self._free.pop() for _ in range(_pages_for(length))]
        offsets = np.arange(len(pages) * PAGE).reshape(-1, PAGE)
        self._places.positions[pages] = self._places.orders[pages] = start + offsets
        self._places.ends[pages] = np.where(offsets < length, _NEVER, 0)
        return pages


def _reading_rows(tokens: Sequence[int], pages: list[int], width: int) -> Iterator[Row]:
    for start in range(0, len(tokens), width):
        positions = np.arange(start, end := min(start + width, len(tokens)))
        places = np.array(pages)[positions // PAGE] * PAGE + positions % PAGE
        yield tokens[start:end], positions, positions, places, pages[: _pages_for(end)]


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def in_steps(rows: Iterable[Row], shape: tuple[int, int], most_pages: int) -> Iterator[Step]:
    for batch in itertools.batched(rows, shape[0]):
        shapes = (shape, shape, shape, shape, (shape[0], most_pages))
        step = Step(*(np.zeros(field_shape, np.int32) for field_shape in shapes))
        for number, row in enumerate(batch):
            for array, values in zip(step, row, strict=True):
                array[number, : len(values)] = values
        yield step


def rounded(size: int) -> int:
    """Round up to a power of two, since each size of cache needs its own compilation."""
    return 1 << (size - 1).bit_length()

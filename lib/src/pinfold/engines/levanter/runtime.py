"""Scoring and sampling with Levanter: which tokens go into each step of a `PagedModel`."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np

from pinfold.data.batching.trees import grow, in_forests
from pinfold.data.tokens.questions import Option
from pinfold.engines.levanter.arrays import from_hugging_face
from pinfold.engines.levanter.devices import keep_programs
from pinfold.engines.levanter.families import family_config
from pinfold.engines.levanter.paged import PAGE, PagedModel, Places, Step
from pinfold.inference.generation import Generation
from pinfold.inference.model import Model
from pinfold.inference.runtime import OptionScore

_READING, _WRITING = (16, 16), (32, 1)
"""The shapes, as rows by tokens, of a step that reads prompts and of one that writes."""
_TARGETS_AT_ONCE = 256
_LEAST_PLACES, _LEAST_TREE = 512, 4096
_CACHE_BYTES = {"cpu": 2**31}
_ACCELERATOR_CACHE_BYTES = 2**33

Row = tuple[Any, Any, Any, Any]
"""One row of a `Step`, with a value for each of its fields."""


class LevanterRuntime:
    def __init__(self, model: Model) -> None:
        keep_programs()
        shape = model.weights.model
        config = family_config(shape, model.seq_len)
        with self._on_one_device():
            vocabulary = hax.Axis("vocab", shape.vocab_size)
            empty = eqx.filter_eval_shape(config.build, vocabulary, key=jax.random.PRNGKey(0))
            self._model = PagedModel(from_hugging_face(empty, model.path, jnp.float32, {}))

    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        room = _rounded(max(_LEAST_TREE, *(len(option.tokens) for option in options)))
        scores: dict[int, OptionScore] = {}
        with self._on_one_device():
            for numbers in in_forests(options, room):
                scored = self._score_forest([options[number] for number in numbers], room)
                scores |= dict(zip(numbers, scored, strict=True))
        return [scores[number] for number in range(len(options))]

    def _score_forest(self, options: Sequence[Option], room: int) -> list[OptionScore]:
        tree, width = grow(options, shares=True), _READING[1]
        count = len(tree.tokens)
        positions, ends = np.zeros((2, PAGE + room), np.int32)
        positions[PAGE:][:count], ends[PAGE:][:count] = tree.positions, PAGE + tree.ends
        self._model.start(Places(positions.reshape(-1, PAGE), ends.reshape(-1, PAGE)))
        reach = ends.reshape(-1, PAGE).max(1)

        def row(start: int) -> Row:
            places = PAGE + np.arange(start, min(start + width, count))
            pages = np.flatnonzero(reach[: places[-1] // PAGE + 1] > places[0])
            return tree.tokens[places - PAGE], positions[places], places, pages

        steps = _steps(map(row, range(0, count, width)), _READING, room // PAGE)
        hidden = np.concatenate([self._model.hidden(step) for step in steps])
        spare = (0, -len(tree.targets) % _TARGETS_AT_ONCE)
        sources, targets = (
            np.pad(array, spare).reshape(-1, _TARGETS_AT_ONCE)
            for array in (tree.sources, tree.targets)
        )
        judged = map(self._model.judge, (hidden[block] for block in sources), targets)
        log_probs, is_top = (
            np.concatenate(blocks)[: len(tree.targets)] for blocks in zip(*judged, strict=True)
        )
        sums, misses = (
            np.bincount(tree.owners, values, len(options)) for values in (log_probs, ~is_top)
        )
        return [
            OptionScore(float(total), not missed)
            for total, missed in zip(sums, misses, strict=True)
        ]

    def write(self, drafts: Sequence[Generation]) -> None:
        """Extend each draft until it is done, in a cache slot that the next draft then takes."""
        room = _rounded(max(_LEAST_PLACES, *(len(draft.prompt) + draft.limit for draft in drafts)))
        budget = _CACHE_BYTES.get(jax.default_backend(), _ACCELERATOR_CACHE_BYTES)
        slots = int(np.clip(budget // (room * self._model.bytes_a_token), 1, _WRITING[0]))
        starts = PAGE + room * np.arange(slots)
        fields = (np.tile(np.arange(room), slots), np.repeat(starts + room, room))
        places = (np.pad(field, (PAGE, 0)).astype(np.int32).reshape(-1, PAGE) for field in fields)
        waiting = collections.deque(
            sorted(drafts, key=lambda draft: -len(draft.prompt) - draft.limit)
        )
        active: dict[int, Generation] = {}
        with self._on_one_device():
            self._model.start(Places(*places))
            while waiting or active:
                free = [start for start in starts.tolist() if start not in active]
                # Several at once, since a step that reads prompts costs the same when half empty.
                if 4 * len(free) >= slots:
                    new = {start: waiting.popleft() for start in free[: len(waiting)]}
                    self._read_prompts(new, room)
                    active |= new
                (step,) = _steps(itertools.starmap(_latest, active.items()), _WRITING, room // PAGE)
                logits = self._model.logits(self._model.hidden(step))
                for draft, draft_logits in zip(active.values(), logits, strict=False):
                    draft.extend(draft_logits)
                active = {start: draft for start, draft in active.items() if not draft.is_done}

    def _read_prompts(self, drafts: dict[int, Generation], room: int) -> None:
        """Read prompts into the cache, leaving each one's last token for the next step.

        `drafts` is keyed by the first place of each draft's slot.
        """
        width = _READING[1]
        rows = (
            _row(start, draft.prompt[at : min(at + width, len(draft.prompt) - 1)], at)
            for start, draft in drafts.items()
            for at in range(0, len(draft.prompt) - 1, width)
        )
        for step in _steps(rows, _READING, room // PAGE):
            self._model.hidden(step)

    @contextlib.contextmanager
    def _on_one_device(self) -> Iterator[None]:
        mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("data",))
        with jax.set_mesh(mesh), hax.axis_mapping({}), jax.default_matmul_precision("highest"):
            yield


def _latest(start: int, draft: Generation) -> Row:
    at = len(draft.prompt) + len(draft.written) - 1
    return _row(start, draft.written[-1:] or draft.prompt[-1:], at)


def _row(start: int, tokens: Sequence[int], position: int) -> Row:
    end = position + len(tokens)
    pages = range(start // PAGE, (start + end - 1) // PAGE + 1)
    return tokens, range(position, end), range(start + position, start + end), pages


def _steps(rows: Iterable[Row], shape: tuple[int, int], most_pages: int) -> Iterator[Step]:
    for batch in itertools.batched(rows, shape[0]):
        shapes = (shape, shape, shape, (shape[0], most_pages))
        step = Step(*(np.zeros(field_shape, np.int32) for field_shape in shapes))
        for number, row in enumerate(batch):
            for array, values in zip(step, row, strict=True):
                array[number, : len(values)] = values
        yield step


def _rounded(places: int) -> int:
    """Round up to a power of two, since each size of cache needs its own compilation."""
    return 1 << (places - 1).bit_length()

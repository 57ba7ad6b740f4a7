"""Scoring and sampling with Levanter, for its own families."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np

from pinfold.data.batching.trees import Tree, grow, in_forests
from pinfold.data.tokens.questions import Option
from pinfold.engines import processor
from pinfold.engines.levanter.arrays import from_hugging_face
from pinfold.engines.levanter.devices import computing_on, keep_programs
from pinfold.engines.levanter.families import family_config
from pinfold.engines.levanter.paged import PagedLevanter
from pinfold.inference.generation import Generation
from pinfold.inference.model import Model
from pinfold.inference.paging import Places, Row, Step, in_steps, rounded, write_paged
from pinfold.inference.runtime import OptionScore
from pinfold.inference.sizing import PAGE, Sizing

_TARGETS_AT_ONCE = 256
_LEAST_TREE = 4096
_FromStates = Callable[[Any, Any], tuple[Any, Any]]


class LevanterRuntime:
    def __init__(self, model: Model) -> None:
        keep_programs()
        shape, platform = model.shape, jax.default_backend()
        if platform == "cpu":
            processor.keep_freed_memory()
        sizing = Sizing(shape, model.dtype, platform, min(jax.local_device_count(), shape.layers))
        config = family_config(shape, model.seq_len)
        with computing_on(jax.local_devices(backend="cpu")[0]):
            vocabulary = hax.Axis("vocab", shape.vocab_size)
            empty = eqx.filter_eval_shape(config.build, vocabulary, key=jax.random.PRNGKey(0))
            on_host = from_hugging_face(empty, model.path, jnp.dtype(model.dtype), {})
            self._model = PagedLevanter(sizing)
            self._model.load(on_host)

    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        judged = self._by_option(options, self._model.judge)
        return [OptionScore(own.tolist(), bool(were_top.all())) for own, were_top in judged]

    def likeliest(
        self, options: Sequence[Option], count: int, vocab_size: int
    ) -> list[tuple[Any, Any]]:
        return self._by_option(
            options, lambda hidden, _: self._model.likeliest(hidden, count, vocab_size)
        )

    def write(self, drafts: Sequence[Generation]) -> Iterator[Generation]:
        with computing_on(self._model.devices[0]):
            yield from write_paged(self._model, drafts)

    def hidden_states(self, tokens: Sequence[int], layers: Sequence[int]) -> list[Any]:
        # A tree leaves out an option's last token, which is only a target.
        option = Option(np.array([*tokens, 0], np.int32), np.zeros(len(tokens) + 1, bool))
        pieces = []
        with computing_on(self._model.devices[0]):
            for step in self._start(grow([option], True), rounded(max(_LEAST_TREE, len(tokens)))):
                states: list[Any] = []
                states.append(self._model.normed(self._model.hidden(step, states)))
                pieces.append([np.asarray(states[layer], np.float32) for layer in layers])
        return [np.concatenate(of_layer)[: len(tokens)] for of_layer in zip(*pieces, strict=True)]

    def close(self) -> None:
        """Do nothing, since the model runs in this process."""

    def _by_option(self, options: Sequence[Option], function: _FromStates) -> list[tuple[Any, Any]]:
        """Return each option's part of `function(states, targets)`, as NumPy arrays."""
        room = rounded(max(_LEAST_TREE, *(len(option.tokens) for option in options)))
        results: dict[int, tuple[Any, Any]] = {}
        with computing_on(self._model.devices[0]):
            for numbers in in_forests(options, room):
                parts = self._in_forest([options[number] for number in numbers], room, function)
                results |= dict(zip(numbers, parts, strict=True))
        return [results[number] for number in range(len(options))]

    def _in_forest(
        self, options: Sequence[Option], room: int, function: _FromStates
    ) -> Iterator[tuple[Any, Any]]:
        tree = grow(options, shares=True)
        hidden = np.concatenate([self._model.hidden(step) for step in self._start(tree, room)])
        spare = (0, -len(tree.targets) % _TARGETS_AT_ONCE)
        sources, targets = (
            np.pad(array, spare).reshape(-1, _TARGETS_AT_ONCE)
            for array in (tree.sources, tree.targets)
        )
        results = map(function, (hidden[block] for block in sources), targets)
        ends = np.cumsum([option.scored.sum() for option in options])
        first, second = (
            np.split(np.concatenate(blocks), ends)[:-1] for blocks in zip(*results, strict=True)
        )
        return zip(first, second, strict=True)

    def _start(self, tree: Tree, room: int) -> Iterator[Step]:
        """Lay a prefix tree out in the cache, depth first, and return the steps that read it."""
        count, shape = len(tree.tokens), self._model.sizing.reading_shape
        positions, ends = np.zeros((2, PAGE + room), np.int32)
        positions[PAGE:][:count], ends[PAGE:][:count] = tree.positions, PAGE + tree.ends
        fields = (positions, np.arange(PAGE + room, dtype=np.int32), ends)
        self._model.start(Places(*(field.reshape(-1, PAGE) for field in fields)))
        reach = ends.reshape(-1, PAGE).max(1)

        def row(start: int) -> Row:
            places = PAGE + np.arange(start, min(start + shape[1], count))
            pages = np.flatnonzero(reach[: places[-1] // PAGE + 1] > places[0])
            return tree.tokens[places - PAGE], positions[places], places, places, pages

        return in_steps(map(row, range(0, count, shape[1])), shape, room // PAGE)

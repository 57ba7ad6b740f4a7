"""Scoring and sampling the experiment's own JAX model, from its checkpoint.

Such a model has no key-value cache, so each new token takes a pass over the whole text.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from levanter.layers.attention import AttentionMask
from levanter.models.lm_model import split_activations

from pinfold.data.tokens.questions import Option
from pinfold.engines.levanter.choosing import JAX, judged
from pinfold.engines.levanter.devices import computing_on, keep_programs
from pinfold.engines.levanter.families import family_config
from pinfold.engines.levanter.own_model import build_own
from pinfold.engines.levanter.storage import load_checkpoint
from pinfold.inference.choosing import extend
from pinfold.inference.generation import Generation
from pinfold.inference.model import Model
from pinfold.inference.paging import rounded
from pinfold.inference.runtime import OptionScore
from pinfold.models.description import Description
from pinfold.spec.components import module_of
from pinfold.spec.errors import InputError
from pinfold.spec.signature import Call

_ROWS, _LEAST_TOKENS = 8, 64


class OwnModelRuntime:
    def __init__(self, model: Model) -> None:
        keep_programs()
        own = cast(Description, model.own)
        call = Call.of_section(own.jax, "the model", "shape", "key")
        build = functools.partial(build_own, call, own.model, family_config(own.model, own.seq_len))
        self._seq_len, self._layers = own.seq_len, own.model.layers
        self._on_device = functools.partial(computing_on, jax.local_devices()[0])
        with self._on_device() as mesh:
            try:
                empty = eqx.filter_eval_shape(build, jax.random.PRNGKey(0))
            except ModuleNotFoundError as error:
                if error.name != module_of(call.function):
                    raise
                raise InputError(
                    f"This model is built by {call.function}. Add `import {error.name}` to the "
                    "module that samples it, so that its code is in the id."
                ) from None
            own.require_same_code()
            loaded = load_checkpoint(empty, model.path, axis_mapping={}, mesh=mesh, subpath="model")
            self._model = jax.tree.map(
                lambda leaf: leaf.astype(model.dtype) if eqx.is_inexact_array(leaf) else leaf,
                loaded,
            )

    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        scores = []
        with self._on_device():
            for option in options:
                inputs = self._padded([option.tokens[:-1]], 1)
                targets = np.resize(option.tokens[1:], inputs.shape[1])
                places = np.flatnonzero(option.scored[1:])
                results = _judge(self._model, inputs, targets)
                log_probs, is_top = (np.asarray(array)[places] for array in results)
                scores.append(OptionScore(log_probs.tolist(), bool(is_top.all())))
        return scores

    def write(self, drafts: Sequence[Generation]) -> Iterator[Generation]:
        waiting = list(drafts)
        while waiting:
            # A text is padded by its own length, so that its rounding is its own too.
            width = min(self._width(len(draft.tokens)) for draft in waiting[: 4 * _ROWS])
            alike = (draft for draft in waiting if self._width(len(draft.tokens)) == width)
            batch = list(itertools.islice(alike, _ROWS))
            lasts = np.resize([len(draft.tokens) - 1 for draft in batch], _ROWS)
            with self._on_device():
                tokens = self._padded([draft.tokens for draft in batch], _ROWS)
                extend(batch, _next_logits(self._model, tokens, lasts), JAX)
            yield from (draft for draft in batch if draft.is_done)
            waiting = [draft for draft in waiting if not draft.is_done]

    def hidden_states(self, tokens: Sequence[int], layers: Sequence[int]) -> list[Any]:
        if set(layers) != {self._layers}:
            raise InputError("A model of your own returns only its last states. Ask for layer -1.")
        with self._on_device():
            states = eqx.filter_jit(_hidden)(self._model, self._padded([tokens], 1))
        return [np.asarray(states, np.float32)[0, : len(tokens)]] * len(layers)

    def close(self) -> None:
        """Do nothing, since the model runs in this process."""

    def _width(self, tokens: int) -> int:
        return min(self._seq_len, rounded(max(_LEAST_TOKENS, tokens)))

    def _padded(self, texts: Sequence[Any], rows: int) -> Any:
        """Pad texts at their ends, which training has shown that no earlier token sees."""
        tokens = np.zeros((rows, self._width(max(map(len, texts)))), np.int32)
        for row, text in zip(tokens, texts, strict=False):
            row[: len(text)] = text
        return tokens


def _hidden(model: Any, tokens: Any) -> Any:
    ids = hax.named(tokens, ("batch", "position"))
    mask = AttentionMask.causal().with_segment_ids(hax.zeros_like(ids))
    hidden, _ = split_activations(model.activations(ids, mask))
    return hidden.rearrange(("batch", "position", "embed")).array


def _logits(model: Any, hidden: Any) -> Any:
    head = model.get_lm_head().rearrange(("vocab", "embed")).array
    return jnp.einsum("te,ve->tv", hidden, head, preferred_element_type=jnp.float32)


@eqx.filter_jit
def _next_logits(model: Any, tokens: Any, lasts: Any) -> Any:
    return _logits(model, _hidden(model, tokens)[jnp.arange(len(tokens)), lasts])


@eqx.filter_jit
def _judge(model: Any, tokens: Any, targets: Any) -> tuple[Any, Any]:
    return judged(_logits(model, _hidden(model, tokens)[0]), targets)

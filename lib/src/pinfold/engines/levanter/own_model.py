"""The experiment's own JAX model, wrapped as a Levanter model."""

from typing import Any, NoReturn

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from levanter.layers.attention import AttentionMask
from levanter.models.lm_model import LmHeadModel, split_activations

from pinfold.engines.levanter.arrays import compiled, whole
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.loading import load_function
from pinfold.spec.model import Transformer
from pinfold.spec.signature import Call

_ROUNDING = 1e-5
"""A change up to this fraction of the largest hidden value counts as rounding error.

It is not zero, because a causal convolution by FFT mixes later tokens into its rounding.
"""


class OwnModel(LmHeadModel):
    """A wrapper that keeps all but a model's arrays static, so it can be compiled and saved."""

    arrays: Any
    rest: Any = eqx.field(static=True)
    shape: Any = eqx.field(static=True)

    @property
    def config(self) -> Any:
        return self.shape

    @property
    def Vocab(self) -> hax.Axis:
        return hax.Axis("vocab", len(self._model.head))

    def activations(
        self, input_ids: Any, attn_mask: Any = None, *, key: Any = None, pos_ids: Any = None
    ) -> Any:
        rows = ("batch", "position")
        tokens = input_ids.rearrange(rows).array
        segment_ids = attn_mask.segment_ids
        segments = segment_ids[0].rearrange(rows).array if segment_ids else jnp.zeros_like(tokens)
        keys = None if key is None else jax.random.split(key, len(tokens))
        hidden = jax.vmap(self._model)(tokens, segments, keys)
        if hidden.shape != (*tokens.shape, self.Embed.size):
            raise InputError(
                f"The model returns the shape {hidden.shape[1:]} for {tokens.shape[1]} tokens. It "
                f"must return a hidden state of model.width ({self.Embed.size}) for each."
            )
        return hax.auto_sharded(hax.named(hidden, (*rows, "embed")))

    def get_lm_head(self) -> Any:
        return hax.named(self._model.head, ("vocab", "embed"))

    @classmethod
    def init(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("The experiment's function builds it.")

    def resize_vocab(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("It is built at its size.")

    @property
    def _model(self) -> Any:
        leaves, structure = self.rest
        return eqx.combine(self.arrays, jax.tree.unflatten(structure, leaves))


def build_own(call: Call, shape: Transformer, config: Any, key: jax.Array) -> Any:
    model = load_function(call)(shape, key)
    if isinstance(model, LmHeadModel):
        return model
    wanted = (shape.vocab_size, shape.width)
    if not callable(model) or getattr(getattr(model, "head", None), "shape", None) != wanted:
        raise InputError(
            "The function must return a module that is called with tokens, segments and key, and "
            f"has an array `head` of the shape {wanted}; or one of Levanter's LmHeadModels."
        )
    arrays, rest = eqx.partition(model, eqx.is_array)
    if not all(map(eqx.is_inexact_array, jax.tree.leaves(arrays))):
        raise InputError("Each of its arrays is trained, so make whole numbers in its call.")
    leaves, structure = jax.tree.flatten(rest)
    return OwnModel(arrays, (tuple(leaves), structure), config)


def refuse_leaks(run: Run, model: Any, trainer: Any) -> None:
    """Refuse a model in which a token sees a later one, or another document of its row."""
    forward, size = compiled(_hidden, trainer.compute_axis_mapping), run.model.vocab_size
    place = np.arange(run.train.seq_len, dtype=np.int32)
    # An odd place, so that a model that is causal only between blocks of tokens is found too.
    is_second, is_later = place >= len(place) // 2, place >= min(3 * len(place) // 4 | 1, place[-1])

    def hidden(changed: Any) -> Any:
        rows = ((place + changed) % size, is_second.astype(np.int32))
        copies = (np.tile(row, (trainer.config.data_axis_size, 1)) for row in rows)
        states = forward(model, *(hax.named(row, ("batch", "position")) for row in copies))
        return whole(states)[is_second & ~is_later].astype(np.float32)

    usual, name = hidden(0), run.get("jax.function")

    def is_moved_by(changed: Any) -> bool:
        return bool((abs(hidden(changed) - usual) > _ROUNDING * abs(usual).max(initial=0)).any())

    if is_moved_by(is_later):
        raise InputError(
            f"In the model {name}, a token sees a later one, so its loss would mean nothing. "
            "Mask its attention with a lower triangle."
        )
    # A row of chunks is one document, but the options of a question are always several.
    has_one_document = run.data.packing == "chunks" and not run.data.tasks
    if not has_one_document and is_moved_by(~is_second):
        raise InputError(
            f"In the model {name}, a token sees another document. Mask by `segments`, or set "
            "data.packing=chunks, where attention is meant to cross documents."
        )


def _hidden(model: Any, ids: hax.NamedArray, segments: hax.NamedArray) -> Any:
    mask = AttentionMask.causal().with_segment_ids(segments)
    hidden, _ = split_activations(model.activations(ids, mask))
    return hidden.rearrange(("batch", "position", "embed")).array[0]

"""A JAX model of the experiment, as one of Levanter's."""

from typing import Any, NoReturn

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from levanter.layers.attention import AttentionMask
from levanter.models.lm_model import LmHeadModel, split_activations

from pinfold.engines.levanter.arrays import compiled, whole
from pinfold.spec.errors import InputError, warn_once
from pinfold.spec.loading import with_options
from pinfold.spec.run import Run


class OwnModel(LmHeadModel):
    """All that is not an array is static, so that the rest can be compiled and saved."""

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
        known = attn_mask.segment_ids
        segments = known[0].rearrange(rows).array if known else jnp.zeros_like(tokens)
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


def build_own(run: Run, config: Any, key: jax.Array) -> Any:
    model = with_options(run.calls["jax"])(run.model, key)
    if isinstance(model, LmHeadModel):
        return model
    wanted = (run.model.vocab_size, run.model.width)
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


def warn_of_leaks(run: Run, model: Any, trainer: Any) -> None:
    """Some models mean to look across documents, so it is not refused."""
    forward, size = compiled(_hidden, trainer.compute_axis_mapping), run.model.vocab_size
    place = np.arange(run.train.seq_len, dtype=np.int32)
    is_second, is_last = place >= len(place) // 2, place == place[-1]

    def hidden(changed: Any) -> Any:
        given = ((place + changed) % size, is_second.astype(np.int32))
        copies = (np.tile(one, (trainer.config.data_axis_size, 1)) for one in given)
        found = forward(model, *(hax.named(one, ("batch", "position")) for one in copies))
        return whole(found)[is_second & ~is_last]

    usual = hidden(0)
    for what, changed in {"another document": ~is_second, "a later one": is_last}.items():
        if not np.allclose(hidden(changed), usual, atol=1e-6):
            warn_once(f"In the model {run.get('jax.function')}, a token sees {what}.")


def _hidden(model: Any, ids: hax.NamedArray, segments: hax.NamedArray) -> Any:
    mask = AttentionMask.causal().with_segment_ids(segments)
    hidden, _ = split_activations(model.activations(ids, mask))
    return hidden.rearrange(("batch", "position", "embed")).array[0]

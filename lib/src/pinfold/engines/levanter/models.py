"""A run's model, and the part of it that is trained: all of it, or an adapter."""

import functools
from typing import Any, cast

import equinox as eqx
import haliax as hax
import jax

from pinfold.engines.levanter import adapters
from pinfold.engines.levanter.leaves import Leaf, describe_leaves, units
from pinfold.engines.levanter.own_model import build_own
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.lora import Lora


class Models:
    def __init__(self, run: Run, config: Any) -> None:
        self._run = run
        self.config = config
        self._lora = run.adapter

    def random(self, key: jax.Array) -> Any:
        if self._run.jax:
            return build_own(self._run.calls["jax"], self._run.model, self.config, key)
        return self.config.build(hax.Axis("vocab", self._run.model.vocab_size), key=key)

    @functools.cached_property
    def shape(self) -> Any:
        return eqx.filter_eval_shape(self.random, jax.random.PRNGKey(0))

    @functools.cached_property
    def trained_shape(self) -> Any:
        if not self._lora:
            return self.shape
        tables = [adapters.tables_of(self.shape)] if self._lora.embeddings else []
        return [*adapters.adapters_of(self._adapted_shape), *tables]

    def new_adapters(self, key: jax.Array) -> list[Any]:
        """Initialize the adapters. The base weights go unused, so the compiler never makes them."""
        return adapters.adapters_of(self._adapted(key))

    def joined(self, trained: Any, frozen: Any, is_training: bool = False) -> Any:
        if not self._lora:
            return trained
        dropout = (is_training and self._lora.dropout) or 0.0
        return adapters.attach(trained, frozen, self._adapted_shape, dropout)

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        """A `Leaf` for each of the `units` that are trained."""
        described = describe_leaves(self.joined(self.trained_shape, self.shape))
        return [described[id(unit)] for unit in units(self.trained_shape)]

    def named(self, trained: Any) -> dict[str, jax.Array]:
        """Return the trained arrays by name, with stacked arrays split into their layers."""
        arrays: dict[str, jax.Array] = {}
        for leaf, unit in zip(self.leaves, units(trained), strict=True):
            array = getattr(unit, "array", unit)
            arrays |= dict(zip(leaf.names, array if leaf.is_stacked else [array], strict=True))
        return arrays

    @functools.cached_property
    def _adapted_shape(self) -> Any:
        return eqx.filter_eval_shape(self._adapted, jax.random.PRNGKey(0))

    def _adapted(self, key: jax.Array) -> Any:
        return adapters.with_adapters(self.random(key), cast(Lora, self._lora), key)

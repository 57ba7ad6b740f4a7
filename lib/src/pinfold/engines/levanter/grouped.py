"""Updates with a learning rate and a weight decay for each parameter.

They serve parameter groups, Muon, and the experiment's own optimizers.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import optax

from pinfold.engines.levanter.leaves import Leaf
from pinfold.nodes.train.spec.optimizer import AdamW, Muon, Optimizer
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.loading import load_function


class Treated(NamedTuple):
    """A leaf with its `Treatment`, as arrays that have a value for each of its layers."""

    leaf: Leaf
    lr_scale: Any
    weight_decay: Any
    frozen: Any


class Groups:
    def __init__(self, run: Run, leaves: list[Leaf]) -> None:
        self._run = run
        self._every = [self._treated(leaf) for leaf in leaves]
        self._kept = [treated for treated in self._every if not treated.frozen.all()]

    def moving(self, tree: Any) -> Any:
        """Drop the leaves that are frozen in every layer, which need no state and no gradient."""
        return _only(tree, [not treated.frozen.all() for treated in self._every])

    def gradients(self, tree: Any) -> Any:
        return self._each(
            lambda treated, gradient: jnp.where(treated.frozen, 0, gradient), self.moving(tree)
        )

    def filled(self, updates: Any, parameters: Any) -> Any:
        zeros = jax.tree.map(jnp.zeros_like, parameters)
        return eqx.combine(updates, zeros, is_leaf=hax.is_named_array)

    def at_rates(self, rates: jax.Array) -> optax.GradientTransformationExtraArgs:
        """Build the optimizer of the `moving` leaves. Its state starts with the update count."""
        settings = self._run.optimizer
        clip = optax.clip_by_global_norm(settings.clip or math.inf)
        inner = optax.chain(clip, self._direction(rates))

        def step(treated: Treated, direction: jax.Array, weights: jax.Array) -> jax.Array:
            is_adams = isinstance(settings, Muon) and treated.leaf.role != "matrix"
            rate = rates[1] if is_adams else jnp.ravel(rates)[0]
            plain = direction if isinstance(settings, Optimizer) else -rate * direction
            return jnp.where(
                treated.frozen,
                0,
                treated.lr_scale * (plain - rate * treated.weight_decay * weights),
            )

        def update(gradients: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
            directions, after = inner.update(gradients, state[1], params, **extra)
            return self._each(step, directions, params), (state[0] + 1, after)

        return optax.GradientTransformationExtraArgs(
            lambda params: (jnp.zeros((), jnp.int32), inner.init(params)), update
        )

    def _direction(self, rates: jax.Array) -> Any:
        settings = self._run.optimizer
        if isinstance(settings, Optimizer):
            return load_function(self._run.calls["optimizer"])(rates)
        adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)
        return adam if isinstance(settings, AdamW) else self._muon(settings, adam)

    def _muon(self, settings: Muon, adam: Any) -> optax.GradientTransformation:
        is_matrix = [treated.leaf.role == "matrix" for treated in self._kept]
        matrices = [treated.leaf for treated in self._kept if treated.leaf.role == "matrix"]
        axes = [optax.contrib.MuonDimensionNumbers(leaf.inputs, leaf.outputs) for leaf in matrices]
        muon = optax.contrib.scale_by_muon(
            beta=settings.momentum,
            weight_dimension_numbers=lambda tree: jax.tree.unflatten(
                jax.tree.structure(tree), axes
            ),
        )

        def split(tree: Any) -> tuple[Any, Any]:
            return _only(tree, is_matrix), _only(tree, [not flag for flag in is_matrix])

        def rescaled(treated: Treated, direction: jax.Array) -> jax.Array:
            """Replace Muon's original scale, which optax has applied, with the run's scale."""
            leaf = treated.leaf
            if leaf.role != "matrix":
                return direction
            sides = [math.prod(leaf.shape[n] for n in side) for side in (leaf.outputs, leaf.inputs)]
            original = settings.replace(scaling="original").update_scale(*sides)
            return direction * (settings.update_scale(*sides) / original)

        def init(params: Any) -> tuple[Any, Any]:
            matrix_params, other_params = split(params)
            return muon.init(matrix_params), adam.init(other_params)

        def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            steps = zip((muon, adam), split(gradients), state, strict=True)
            directions, after = zip(*(rule.update(*inputs) for rule, *inputs in steps), strict=True)
            whole = eqx.combine(*directions, is_leaf=hax.is_named_array)
            return self._each(rescaled, whole), after

        return optax.GradientTransformation(init, update)

    def _each(self, function: Callable[..., jax.Array], *trees: Any) -> Any:
        per_leaf = zip(self._kept, *map(jax.tree.leaves, trees), strict=True)
        return jax.tree.unflatten(
            jax.tree.structure(trees[0]), [function(*args) for args in per_leaf]
        )

    def _treated(self, leaf: Leaf) -> Treated:
        treatments = [self._run.optimizer.treatment(name, leaf.decays) for name in leaf.names]
        shape = (-1, *[1] * (len(leaf.shape) - 1)) if leaf.is_stacked else ()
        scales, decays, frozen = (
            np.array(column, np.float32).reshape(shape) for column in zip(*treatments, strict=True)
        )
        return Treated(leaf, scales, decays, frozen > 0)


def _only(tree: Any, kept: list[bool]) -> Any:
    """Replace with None each array whose entry in `kept` is false."""
    mask = jax.tree.unflatten(jax.tree.structure(tree, hax.is_named_array), kept)
    return eqx.filter(tree, mask, is_leaf=hax.is_named_array)

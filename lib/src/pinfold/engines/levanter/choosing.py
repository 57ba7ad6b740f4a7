"""Choosing tokens with JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pinfold.inference.choosing import Arrays


class JaxArrays(Arrays):
    xp = jnp

    def run(self, function: Callable[..., Any], *arrays: Any, **settings: Any) -> Any:
        return _compiled(function, tuple(settings))(self, *arrays, **settings)

    def argmax(self, array: Any) -> Any:
        # On a CPU, XLA vectorizes these two plain reductions, and not its own argmax.
        is_top = array == array.max(-1, keepdims=True)
        return jnp.where(is_top, jnp.arange(array.shape[-1]), array.shape[-1] - 1).min(-1)

    def top(self, array: Any, count: int) -> tuple[Any, Any]:
        return jax.lax.top_k(array, count)


JAX = JaxArrays()


@functools.cache
def _compiled(function: Callable[..., Any], settings: tuple[str, ...]) -> Any:
    return jax.jit(function, static_argnums=0, static_argnames=settings)


def judged(logits: Any, targets: Any) -> tuple[Any, Any]:
    """Return each target's log-probability, and whether it is the likeliest token."""
    chosen = JAX.take(logits, targets)
    return chosen - jax.nn.logsumexp(logits, -1), chosen == logits.max(-1)

"""Levanter's loss and the choice of its kernel, and JAX's functions for an objective's loss."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from levanter.kernels.pallas.fused_cross_entropy_loss import api

from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.arrays import Ops

IMPLEMENTATIONS = {
    "fused": "xla_fast_bwd",
    "plain": "reference",
    "xla": "xla",
    "batched_xla": "batched_xla",
}


JAX_OPS = Ops(
    exp=jnp.exp,
    log=jnp.log,
    sigmoid=jax.nn.sigmoid,
    log_sigmoid=jax.nn.log_sigmoid,
    softplus=jax.nn.softplus,
    where=jnp.where,
    clip=jnp.clip,
    stop_gradient=jax.lax.stop_gradient,
)


def next_token_loss(run: Run, model: Any, example: Any, *, key: Any = None) -> Any:
    """Return the mean over rows of each row's weighted sum. `TrainingExamples` says why."""
    weighted = model.compute_next_token_loss(
        example, key=key, reduction=None, logsumexp_weight=run.train.z_loss
    )
    return weighted.sum() / example.tokens.axis_size("batch")


@contextlib.contextmanager
def with_loss_kernel(name: str) -> Iterator[None]:
    """Make Levanter use one kernel for the loss. Its models have no setting that reaches it."""
    usual, api._default_implementations = (
        api._default_implementations,
        lambda: (IMPLEMENTATIONS[name],),
    )
    try:
        yield
    finally:
        api._default_implementations = usual

"""Levanter's AdamW, with its peak rate as state, and with non-finite steps skipped on request."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from pinfold.spec.run import Run
from pinfold.train.levanter.config import adam_config


class OptimizerState(NamedTuple):
    adam: Any
    peak_lr: jax.Array
    """As a constant it would be compiled into the step, and each rate of a sweep compiled anew."""
    grad_norm: jax.Array

    @property
    def lr(self) -> float:
        """The rate of the last update."""
        return float(self.peak_lr) * float(self.adam.hyperparams["learning_rate"])


def build(run: Run) -> optax.GradientTransformationExtraArgs:
    """Its state starts with a peak rate of zero; `with_peak_lr` sets the real one."""
    adam = adam_config(run).build(run.train.total_steps)

    def init(params: Any) -> OptimizerState:
        zero = jnp.zeros((), jnp.float32)
        return OptimizerState(adam.init(params), zero, zero)

    def update(
        grads: Any, state: OptimizerState, params: Any = None, **extra: Any
    ) -> tuple[Any, OptimizerState]:
        norm = optax.global_norm(grads)
        updates, after = adam.update(grads, state.adam, params, **extra)
        updates = jax.tree.map(lambda update: update * state.peak_lr, updates)
        if run.optimizer.skip_nonfinite:
            # Unlike `optax.apply_if_finite`, this lets the schedule move on with the steps.
            finite = jnp.isfinite(norm) & jnp.isfinite(extra["loss"])
            updates = jax.tree.map(lambda update: jnp.where(finite, update, 0), updates)
            moments = jax.tree.map(
                lambda new, old: jnp.where(finite, new, old),
                after.inner_state,
                state.adam.inner_state,
            )
            after = after._replace(inner_state=moments)
        return updates, OptimizerState(after, state.peak_lr, norm)

    return optax.GradientTransformationExtraArgs(init, update)


def with_peak_lr(state: OptimizerState, lr: float) -> OptimizerState:
    return state._replace(peak_lr=jax.device_put(jnp.float32(lr), state.peak_lr.sharding))

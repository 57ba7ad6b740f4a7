"""A run's optimizer, with its rate as state, and with non-finite steps skipped on request."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from levanter.tracker import defer_tracker_for_jit

from pinfold.engines.levanter.config import adam_config
from pinfold.project.signature import Call
from pinfold.spec.optimizer import AdamW, Optimizer
from pinfold.spec.run import Run
from pinfold.worker.components import load_component


class OptimizerState(NamedTuple):
    adam: Any
    """Or any other optimizer's state. Checkpoints know it by this name."""
    lr: jax.Array
    """Set before each step. Compiled in, every rate and schedule would need its own program."""
    grad_norm: jax.Array
    skipped: jax.Array


def build(run: Run) -> optax.GradientTransformationExtraArgs:
    is_adam = isinstance(run.optimizer, AdamW)
    at_rate = _adam(run) if is_adam else _component(run)

    def init(params: Any) -> OptimizerState:
        inner = at_rate(jnp.zeros((), jnp.float32)).init(params)
        return OptimizerState(inner, *(jnp.zeros((), jnp.float32) for _ in range(3)))

    def update(
        grads: Any, state: OptimizerState, params: Any = None, **extra: Any
    ) -> tuple[Any, OptimizerState]:
        norm = optax.global_norm(grads)
        # Skipping outliers logs through a call to the host, which no compilation cache can hold.
        with defer_tracker_for_jit():
            updates, after = at_rate(state.lr).update(grads, state.adam, params, **extra)
        finite = jnp.asarray(True)
        if run.optimizer.skip_nonfinite:
            finite = jnp.isfinite(norm) & jnp.isfinite(extra["loss"])
            updates = jax.tree.map(lambda update: jnp.where(finite, update, 0), updates)
            after = jax.tree.map(lambda new, old: jnp.where(finite, new, old), after, state.adam)
        skipped = jnp.float32(~finite)
        if is_adam:
            skipped = jnp.float32(_updates_made(after) == _updates_made(state.adam))
            updates = jax.tree.map(lambda update: update * state.lr, updates)
        return updates, OptimizerState(after, state.lr, norm, skipped)

    return optax.GradientTransformationExtraArgs(init, update)


def _adam(run: Run) -> Callable[[Any], Any]:
    """Levanter's takes no traced rate, so it has a rate of 1, and its updates are scaled."""
    adam = adam_config(run).build(1)
    return lambda _: adam


def _component(run: Run) -> Callable[[Any], Any]:
    settings = cast(Optimizer, run.optimizer)
    make, options = load_component(Call.of_optimizer(settings, run.traits.optimizer_parameters))
    clip = optax.clip_by_global_norm(settings.clip or math.inf)
    return lambda rate: optax.chain(clip, make(rate, **options))


def with_lr(trainer_state: Any, lr: float) -> Any:
    state = trainer_state.opt_state
    placed = jax.device_put(np.float32(lr), state.lr.sharding)
    return dataclasses.replace(trainer_state, opt_state=state._replace(lr=placed))


def metrics(run: Run, state: OptimizerState) -> dict[str, float]:
    """Of the last update."""
    found = {"train/grad_norm": float(state.grad_norm), "train/lr": float(state.lr)}
    may_skip = run.optimizer.skip_nonfinite or run.get("optimizer.skip_outliers")
    return found | {"train/skipped": float(state.skipped)} if may_skip else found


def _updates_made(state: Any) -> Any:
    def is_adam(node: object) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    return next(filter(is_adam, jax.tree.leaves(state, is_adam))).count

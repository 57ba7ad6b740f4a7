"""A run's optimizer, with its rate as state, and with non-finite steps skipped on request."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from levanter.optim.skipstep import SkipStepConfig
from levanter.tracker import defer_tracker_for_jit

from pinfold.engines.levanter.config import adam_config
from pinfold.engines.levanter.grouped import Groups
from pinfold.engines.levanter.models import Models
from pinfold.nodes.train.spec.optimizer import AdamW, Muon
from pinfold.nodes.train.spec.run import Run


class OptimizerState(NamedTuple):
    adam: Any
    """The inner optimizer's state, whether or not it is Adam. Checkpoints use this name."""
    lr: jax.Array
    """The learning rate, which is set before each step. Muon has two: its own, and its AdamW's.

    If the rate were compiled in, every rate and schedule would need its own program.
    """
    grad_norm: jax.Array
    skipped: jax.Array


class _LevantersAdam:
    """Levanter's own AdamW, whose state is what the checkpoints of plain AdamW runs hold."""

    def __init__(self, run: Run) -> None:
        self._adam = adam_config(run).build(1)

    def init(self, params: Any, rates: jax.Array) -> Any:
        return self._adam.init(params)

    def gradients(self, tree: Any) -> Any:
        return tree

    def update(self, grads: Any, state: OptimizerState, params: Any, **extra: Any) -> Any:
        """Return updates at a rate of 1, for `finished` to scale. Levanter takes no traced rate."""
        return self._adam.update(grads, state.adam, params, **extra)

    def finished(self, updates: Any, state: OptimizerState, params: Any) -> Any:
        return jax.tree.map(lambda update: update * state.lr, updates)

    def updates_made(self, state: Any) -> Any:
        def is_adam(node: object) -> bool:
            return isinstance(node, optax.ScaleByAdamState)

        return next(filter(is_adam, jax.tree.leaves(state, is_adam))).count


class _Grouped:
    def __init__(self, run: Run, models: Models) -> None:
        self._run, self._models = run, models
        self._window = run.optimizer.skip_outliers

    def init(self, params: Any, rates: jax.Array) -> Any:
        return self._at(rates).init(self._groups.moving(params))

    def gradients(self, tree: Any) -> Any:
        return self._groups.gradients(tree)

    def update(self, grads: Any, state: OptimizerState, params: Any, **extra: Any) -> Any:
        return self._at(state.lr).update(grads, state.adam, self._groups.moving(params), **extra)

    def finished(self, updates: Any, state: OptimizerState, params: Any) -> Any:
        return self._groups.filled(updates, params)

    def updates_made(self, state: Any) -> Any:
        return (state.inner_opt_state if self._window else state)[0]

    def _at(self, rates: jax.Array) -> Any:
        inner = self._groups.at_rates(rates)
        return SkipStepConfig(self._window).wrap(inner) if self._window else inner

    @functools.cached_property
    def _groups(self) -> Groups:
        return Groups(self._run, self._models.leaves)


def build(run: Run, models: Models) -> optax.GradientTransformationExtraArgs:
    is_plain = isinstance(run.optimizer, AdamW) and not (run.optimizer.groups or run.jax)
    inner = _LevantersAdam(run) if is_plain else _Grouped(run, models)

    def init(params: Any) -> OptimizerState:
        rates = jnp.zeros(np.shape(_rates(run, 0)), jnp.float32)
        zeros = (jnp.zeros((), jnp.float32) for _ in range(2))
        return OptimizerState(inner.init(params, rates), rates, *zeros)

    def update(
        grads: Any, state: OptimizerState, params: Any = None, **extra: Any
    ) -> tuple[Any, OptimizerState]:
        grads = inner.gradients(grads)
        norm = optax.global_norm(grads)
        # Skipping outliers logs through a call to the host, which no compilation cache can hold.
        with defer_tracker_for_jit():
            updates, after = inner.update(grads, state, params, **extra)
        if run.optimizer.skip_nonfinite:
            finite = jnp.isfinite(norm) & jnp.isfinite(extra["loss"])
            updates = jax.tree.map(lambda update: jnp.where(finite, update, 0), updates)
            after = jax.tree.map(lambda new, old: jnp.where(finite, new, old), after, state.adam)
        skipped = jnp.float32(inner.updates_made(after) == inner.updates_made(state.adam))
        return inner.finished(updates, state, params), OptimizerState(
            after, state.lr, norm, skipped
        )

    return optax.GradientTransformationExtraArgs(init, update)


def with_lr(trainer_state: Any, run: Run, step: int) -> Any:
    state = trainer_state.opt_state
    rates = _rates(run, run.lr_at(step))
    # `device_put` would have all hosts compare their values, and so wait for the last step.
    placed = jax.make_array_from_callback(rates.shape, state.lr.sharding, lambda _: rates)
    return dataclasses.replace(trainer_state, opt_state=state._replace(lr=placed))


def outcome(state: OptimizerState) -> dict[str, jax.Array]:
    """Pick the values that a step returns apart from its state, which the next step consumes."""
    return {"grad_norm": state.grad_norm, "skipped": state.skipped}


def metrics(run: Run, step: int, outcome: dict[str, jax.Array]) -> dict[str, float]:
    values = {
        "train/grad_norm": float(outcome["grad_norm"]),
        "train/lr": float(np.float32(run.lr_at(step))),
    }
    may_skip = run.optimizer.skip_nonfinite or run.optimizer.skip_outliers
    return values | {"train/skipped": float(outcome["skipped"])} if may_skip else values


def _rates(run: Run, lr: float) -> Any:
    settings = run.optimizer
    return np.array([lr, lr * settings.adam_share] if isinstance(settings, Muon) else lr, "f4")

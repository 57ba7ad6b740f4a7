"""What an engine gives to an objective's loss. The arrays are those of the run's engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Array = Any
"""An array of JAX, of torch, or for metrics of NumPy."""


@dataclass(frozen=True)
class Ops:
    """The array functions with which one loss can be written for both engines.

    Arithmetic, indexing, `abs`, `sum` and `mean` already work alike on both.
    """

    exp: Callable[[Array], Array]
    log: Callable[[Array], Array]
    sigmoid: Callable[[Array], Array]
    log_sigmoid: Callable[[Array], Array]
    softplus: Callable[[Array], Array]
    where: Callable[[Array, Array, Array], Array]
    clip: Callable[[Array, float | None, float | None], Array]
    stop_gradient: Callable[[Array], Array]


@dataclass(frozen=True)
class Tokens:
    """The predicted tokens of a microbatch, with one value for each."""

    losses: Array
    """The negative log-probability of each token, with any `train.z_loss` added."""
    targets: Array
    ops: Ops


@dataclass(frozen=True)
class Sequences:
    """Some examples of the `sequences` layout, with a row for each and a column for each reply."""

    log_probs: Array
    """The sum over the scored tokens of each reply."""
    reference_log_probs: Array | None
    """The same sums as `log_probs` under the reference model, if the objective has one."""
    lengths: Array
    """The number of scored tokens in each reply."""
    parameters: Mapping[str, Array]
    """The trained parameters by name. Empty where only metrics are asked for."""
    ops: Ops

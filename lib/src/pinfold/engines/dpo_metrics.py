"""What is reported of a set of preference pairs."""

from collections.abc import Callable
from typing import Any

import numpy as np

_ROUNDING = 1e-5
"""A gain below this share of the log-probabilities is float32's rounding: a tie, and not a win."""


def dpo_metrics(prefix: str, policy: Any, reference: Any, beta: float) -> dict[str, float]:
    """Each array has a row for each pair: the chosen reply's log-probability, then the other's."""
    policy, reference = np.asarray(policy, np.float64), np.asarray(reference, np.float64)
    with np.errstate(invalid="ignore"):
        each = pair_metrics(policy, reference, beta, lambda values: np.logaddexp(0, values))
        return {f"{prefix}/{name}": float(values.mean()) for name, values in each.items()}


def pair_metrics(
    policy: Any, reference: Any, beta: float, softplus: Callable[[Any], Any]
) -> dict[str, Any]:
    """For each pair, in any framework's arrays."""
    margins = [side[:, 0] - side[:, 1] for side in (policy, reference)]
    gain = margins[0] - margins[1]
    loss, rewards = softplus(-beta * gain), beta * (policy - reference)
    return {
        "loss": loss,
        "dpo_loss": loss,
        "dpo_accuracy": gain > _ROUNDING * abs(reference).sum(1),
        "dpo_margin_policy": margins[0],
        "dpo_margin_ref": margins[1],
        "dpo_chosen_reward": rewards[:, 0],
        "dpo_rejected_reward": rewards[:, 1],
    }

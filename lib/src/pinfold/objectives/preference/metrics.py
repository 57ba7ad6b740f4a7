"""What is reported of a set of preference pairs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pinfold.nodes.train.spec.run import Run

_ROUNDING = 1e-5
"""A gain below this share of the log-probabilities is float32's rounding: a tie, and not a win."""
_NEAR = {"float32": 1e-6, "bfloat16": 2e-3}
"""On other hardware, a gain may move by this share of the log-probabilities."""


def dpo_metrics(prefix: str, policy: Any, reference: Any, run: Run) -> dict[str, float]:
    """Each array has a row for each pair: the chosen reply's log-probability, then the other's."""
    policy, reference = np.asarray(policy, np.float64), np.asarray(reference, np.float64)
    with np.errstate(invalid="ignore"):
        each = pair_metrics(policy, reference, run, lambda values: np.logaddexp(0, values))
        return {f"{prefix}/{name}": float(values.mean()) for name, values in each.items()}


def pair_metrics(
    policy: Any, reference: Any, run: Run, softplus: Callable[[Any], Any]
) -> dict[str, Any]:
    """For each pair, in any framework's arrays."""
    margins = [side[:, 0] - side[:, 1] for side in (policy, reference)]
    gain = margins[0] - margins[1]
    beta, size = run.get("dpo.beta"), abs(reference).sum(1)
    loss, rewards = softplus(-beta * gain), beta * (policy - reference)
    return {
        "loss": loss,
        "dpo_loss": loss,
        "dpo_accuracy": gain > _ROUNDING * size,
        # Rounding can turn these, and so this is how far `reproduce` lets the accuracy move.
        "dpo_near_ties": abs(gain - _ROUNDING * size) < _NEAR[run.train.compute_type] * size,
        "dpo_margin_policy": margins[0],
        "dpo_margin_ref": margins[1],
        "dpo_chosen_reward": rewards[:, 0],
        "dpo_rejected_reward": rewards[:, 1],
    }

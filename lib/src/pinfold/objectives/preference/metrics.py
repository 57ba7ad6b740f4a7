"""What is reported of a set of preference pairs."""

from pinfold.objectives.arrays import Array, Sequences

_ROUNDING = 1e-5
"""A gain below this share of the log-probabilities is float32's rounding: a tie, and not a win."""
_NEAR = {"float32": 1e-6, "bfloat16": 2e-3}
"""On other hardware, a gain may move by this share of the log-probabilities."""


def pair_metrics(pairs: Sequences, beta: float, compute_type: str) -> dict[str, Array]:
    """Return each metric's value for each pair. A pair's first reply is the chosen one."""
    policy, reference = pairs.log_probs, pairs.reference_log_probs
    metrics = {"dpo_margin_policy": _margin(policy)}
    if reference is None:
        # As in SimPO, since whole log-probabilities would only say which reply is the shorter.
        scores = policy / pairs.lengths
        gain, size = _margin(scores), abs(scores).sum(1)
    else:
        scores = policy - reference
        gain, size = _margin(policy) - _margin(reference), abs(reference).sum(1)
        metrics["dpo_margin_ref"] = _margin(reference)
        metrics["dpo_loss"] = pairs.ops.softplus(-beta * gain)
    return metrics | {
        "dpo_accuracy": gain > _ROUNDING * size,
        # Rounding can turn these, and so this is how far `reproduce` lets the accuracy move.
        "dpo_near_ties": abs(gain - _ROUNDING * size) < _NEAR[compute_type] * size,
        "dpo_chosen_reward": beta * scores[:, 0],
        "dpo_rejected_reward": beta * scores[:, 1],
    }


def _margin(values: Array) -> Array:
    return values[:, 0] - values[:, 1]

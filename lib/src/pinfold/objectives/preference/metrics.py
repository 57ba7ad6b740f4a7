"""The metrics that are reported for a set of preference pairs."""

from pinfold.objectives.arrays import Array, Sequences

_ROUNDING = 1e-5
"""The share of the log-probabilities below which a gain is float32's rounding, and so a tie."""
_NEAR = {"float32": 1e-6, "bfloat16": 2e-3}
"""The share of the log-probabilities by which a gain may move on other hardware."""


def pair_metrics(pairs: Sequences, beta: float, compute_type: str) -> dict[str, Array]:
    """Return each metric's value for each pair. A pair's first reply is the chosen one."""
    policy, reference = pairs.log_probs, pairs.reference_log_probs
    metrics = {"dpo_margin_policy": _margin(policy)}
    if reference is None:
        # Average over tokens as SimPO does, since sums would only say which reply is the shorter.
        scores = policy / pairs.lengths
        gain, size = _margin(scores), abs(scores).sum(1)
    else:
        scores = policy - reference
        gain, size = _margin(policy) - _margin(reference), abs(reference).sum(1)
        metrics["dpo_margin_ref"] = _margin(reference)
        metrics["dpo_loss"] = pairs.ops.softplus(-beta * gain)
    return metrics | {
        "dpo_accuracy": gain > _ROUNDING * size,
        # Rounding can flip these pairs, so `reproduce` lets the accuracy move by their share.
        "dpo_near_ties": abs(gain - _ROUNDING * size) < _NEAR[compute_type] * size,
        "dpo_chosen_reward": beta * scores[:, 0],
        "dpo_rejected_reward": beta * scores[:, 1],
    }


def _margin(values: Array) -> Array:
    return values[:, 0] - values[:, 1]

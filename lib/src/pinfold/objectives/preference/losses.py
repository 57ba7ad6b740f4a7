"""The losses on preference pairs. Each takes `Pairs`, and returns one loss for each pair."""

from collections.abc import Mapping
from dataclasses import dataclass

from pinfold.objectives.arrays import Array, Ops


@dataclass(frozen=True)
class Pairs:
    """The argument of a loss on pairs, or of a loss term. Each array has one value per pair."""

    chosen: Array
    """The log-probability of the chosen reply, summed over its tokens."""
    rejected: Array
    reference_chosen: Array
    """The chosen reply's log-probability under the reference model, or None if there is none."""
    reference_rejected: Array
    chosen_tokens: Array
    """The number of tokens in the chosen reply."""
    rejected_tokens: Array
    losses: Array
    """Each pair's loss so far.

    A loss term gets the run's losses. A loss gets DPO's, or None if there is no reference.
    """
    beta: float
    parameters: Mapping[str, Array]
    """The trained parameters by name."""
    ops: Ops


def dpo(pairs: Pairs) -> Array:
    """Direct preference optimization (Rafailov et al. 2023, equation 7)."""
    gain = (pairs.chosen - pairs.rejected) - (pairs.reference_chosen - pairs.reference_rejected)
    return -pairs.ops.log_sigmoid(pairs.beta * gain)


def ipo(pairs: Pairs, per_token: bool = True) -> Array:
    """Identity preference optimization (Azar et al. 2023), which pulls a gain to 1 / (2 beta).

    The paper's formula has the replies' whole log-probabilities. `per_token` takes their means over
    tokens instead, as TRL does, so that beta need not change with the replies' length.
    """
    chosen = pairs.chosen - pairs.reference_chosen
    rejected = pairs.rejected - pairs.reference_rejected
    if per_token:
        chosen, rejected = chosen / pairs.chosen_tokens, rejected / pairs.rejected_tokens
    return (chosen - rejected - 1 / (2 * pairs.beta)) ** 2


def simpo(pairs: Pairs, gamma: float = 0.5) -> Array:
    """Simple preference optimization (Meng et al. 2024), which needs no reference model.

    A reply's reward is beta times its mean log-probability, and `gamma` is the margin to reach.
    """
    margin = pairs.chosen / pairs.chosen_tokens - pairs.rejected / pairs.rejected_tokens
    return -pairs.ops.log_sigmoid(pairs.beta * margin - gamma)

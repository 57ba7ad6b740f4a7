"""Rules that give a run's settings from its size. N is always the non-embedding parameter count.

docs/ladders.md says where each stops holding.
"""

import math
from dataclasses import dataclass

from pinfold.spec.errors import InputError

__all__ = [
    "Batching",
    "batch_tokens",
    "batching",
    "chinchilla_tokens",
    "learning_rate",
    "warmup_tokens",
]

_FITTED_AT = 108e6
"""The size at which Porian et al. 2024 ("Resolving Discrepancies in Compute-Optimal Scaling of
Language Models") anchor their laws for the batch and the rate."""


def batch_tokens(parameters: int) -> int:
    """Return a batch's tokens by Porian et al.: 160 rows of 2,048 at 108M, growing as N^(2/3)."""
    return round(2048 * 160 * math.pow(parameters / _FITTED_AT, 2 / 3))


def learning_rate(parameters: int) -> float:
    """Return half of Porian et al.'s learning rate, as OLMo 3's ladder does.

    Their rate is 0.0047 at 108M, and falls as N^(-1/3).
    """
    return 0.0047 * math.pow(parameters / _FITTED_AT, -1 / 3) / 2


def warmup_tokens(parameters: int) -> int:
    """Return the warmup's tokens by Porian et al.: as many as there are parameters."""
    return parameters


def chinchilla_tokens(parameters: int, multiple: float) -> int:
    """Return a multiple of the compute-optimal 20 tokens a parameter (Hoffmann et al. 2022)."""
    return int(20 * parameters * multiple)


@dataclass(frozen=True)
class Batching:
    tokens: int
    devices: int
    accumulation: int


def batching(target: int, microbatch: int, min_devices: int, max_devices: int) -> Batching:
    """Return the batch of whole microbatches that is nearest a target, by OLMo 3's rule.

    Sizes are in tokens. Devices are added `min_devices` at a time, and past `max_devices` they
    accumulate gradients.
    """
    if max_devices < min_devices:
        raise InputError(
            f"This size needs at least {min_devices} devices, and the limit is {max_devices}. "
            "Raise the limit, or leave the size out."
        )
    microbatch = min(microbatch, target)
    groups = max(1, round(target / (microbatch * min_devices)))
    devices = min_devices * min(max_devices // min_devices, groups)
    accumulation = max(1, round(groups * min_devices / devices))
    return Batching(microbatch * devices * accumulation, devices, accumulation)

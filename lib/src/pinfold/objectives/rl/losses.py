"""The losses of reinforcement learning. Each takes `SampledTokens`, and returns one per token."""

from collections.abc import Callable
from dataclasses import dataclass

from pinfold.objectives.arrays import Array, Ops


@dataclass(frozen=True)
class SampledTokens:
    """The argument of a loss: the model's own tokens of some whole samples, one value for each."""

    log_probs: Array
    """The log-probability under the weights that are being trained. Only this has a gradient."""
    old_log_probs: Array
    """The log-probability under the weights that drew the sample, as the trainer computes it."""
    sampler_log_probs: Array
    """The same as the sampler computed it, which differs by rounding."""
    reference_log_probs: Array | None
    """The log-probability under the run's first weights, or None if `rl.log_kl` is off."""
    advantages: Array
    clip: float | None
    clip_high: float
    sample_mean: Callable[[Array], Array]
    """A function that gives each token the mean of some values over its own sample."""
    ops: Ops

    @property
    def log_ratios(self) -> Array:
        return self.log_probs - self.old_log_probs


def clipped(tokens: SampledTokens) -> Array:
    """PPO's clipped loss, which GRPO, DAPO and Dr. GRPO average in different ways."""
    return _clipped(tokens, tokens.ops.exp(tokens.log_ratios))


def gspo(tokens: SampledTokens) -> Array:
    """Group sequence policy optimization (Zheng et al. 2025), with one ratio for each sample."""
    return _clipped(tokens, _sample_ratios(tokens))


def cispo(tokens: SampledTokens) -> Array:
    """CISPO (MiniMax 2025), which limits a token's weight and never drops its gradient."""
    ops = tokens.ops
    ratios = ops.stop_gradient(ops.clip(ops.exp(tokens.log_ratios), None, tokens.clip_high))
    return -ratios * tokens.advantages * tokens.log_probs


def divergences(log_probs: Array, reference_log_probs: Array, ops: Ops) -> Array:
    """Return each token's estimate of the KL divergence from the reference, which is never < 0."""
    difference = reference_log_probs - log_probs
    return ops.exp(difference) - difference - 1


def are_clipped(tokens: SampledTokens, loss: str) -> Array:
    """Return for each token whether its ratio is past the limit that applies to it."""
    ratios = _sample_ratios(tokens) if loss == "gspo" else tokens.ops.exp(tokens.log_ratios)
    return ratios > tokens.clip_high if loss == "cispo" else _is_past_clip(tokens, ratios)


def _sample_ratios(tokens: SampledTokens) -> Array:
    return tokens.ops.exp(tokens.sample_mean(tokens.log_ratios))


def _clipped(tokens: SampledTokens, ratios: Array) -> Array:
    limited = tokens.ops.clip(ratios, 1 - (tokens.clip or 1), 1 + tokens.clip_high)
    return -tokens.ops.where(_is_past_clip(tokens, ratios), limited, ratios) * tokens.advantages


def _is_past_clip(tokens: SampledTokens, ratios: Array) -> Array:
    has_risen = (ratios > 1 + tokens.clip_high) & (tokens.advantages > 0)
    return has_risen | ((ratios < 1 - (tokens.clip or 1)) & (tokens.advantages < 0))

"""A model's shape as the config of its family in Levanter."""

import dataclasses
import functools
import math
from typing import Any

from levanter.layers.rotary import (
    DefaultRotaryEmbeddingsConfig,
    Llama3RotaryEmbeddingsConfig,
    RotaryEmbeddingsConfig,
)
from levanter.models.llama import LlamaConfig
from levanter.models.olmo3 import Olmo3Config
from levanter.models.qwen import Qwen3Config

from pinfold.spec.model import Transformer


@dataclasses.dataclass(frozen=True)
class _LlamaVariant(LlamaConfig):
    """A Llama config that can also describe Qwen2 and Mistral.

    Levanter's own Qwen2 drops the head size, and its Mistral the window and tied embeddings.
    """

    has_qkv_bias: bool = False
    window: int | None = None

    def attention_config(self) -> Any:
        return dataclasses.replace(
            super().attention_config(),
            use_bias=self.has_qkv_bias,
            use_output_bias=False,
            sliding_window=self.window,
        )


def is_windowed(model: Transformer, seq_len: int) -> bool:
    """Return whether a sliding window applies. Mistral's does not if it covers the whole row."""
    if model.architecture == "mistral":
        return (model.sliding_window or math.inf) < seq_len
    return "sliding_attention" in model.layer_types


def family_config(model: Transformer, seq_len: int, **execution: Any) -> Any:
    olmo3 = functools.partial(
        Olmo3Config, layer_types=tuple(model.layer_types), sliding_window=model.sliding_window
    )
    window = model.sliding_window if is_windowed(model, seq_len) else None
    families = {
        "qwen3": Qwen3Config,
        "olmo3": olmo3,
        "qwen2": functools.partial(_LlamaVariant, has_qkv_bias=True),
        "mistral": functools.partial(_LlamaVariant, window=window),
    }
    return families.get(model.architecture, LlamaConfig)(
        max_seq_len=seq_len,
        hidden_dim=model.width,
        intermediate_dim=model.mlp_width,
        num_layers=model.layers,
        num_heads=model.heads,
        num_kv_heads=model.effective_kv_heads,
        head_dim=model.effective_head_size,
        layer_norm_epsilon=model.norm_eps,
        tie_word_embeddings=model.tie_embeddings,
        rope=_rope_config(model),
        **execution,
    )


def _rope_config(model: Transformer) -> RotaryEmbeddingsConfig:
    scaling = model.rope_scaling
    if scaling is None:
        return DefaultRotaryEmbeddingsConfig(theta=model.rope_theta)
    return Llama3RotaryEmbeddingsConfig(
        theta=model.rope_theta,
        factor=scaling.factor,
        low_freq_factor=scaling.low_frequency,
        high_freq_factor=scaling.high_frequency,
        original_max_position_embeddings=scaling.original_length,
    )

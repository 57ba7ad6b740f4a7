"""Running an export as transformers would, from its files alone and without torch.

This shares no code with the trainer or the writer. A fault in how they name, order or describe
weights would cancel out in a round trip through their own loader; here it shows.
"""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

from pinfold.spec.errors import PinfoldError

Array = Any


def reference_logits(folder: Path, tokens: Array) -> Array:
    """Loads one layer at a time, so that it fits beside a trainer's state."""
    config = json.loads((folder / "config.json").read_bytes())
    unread = _weight_files(folder)

    def take(name: str) -> Array:
        if name not in unread:
            raise PinfoldError(f"The export lacks the weight {name}.")
        with safe_open(unread.pop(name), "numpy") as file:
            return jnp.asarray(file.get_tensor(name))

    parts = ["post_attention_layernorm"]
    parts += ["post_feedforward_layernorm" if _is_olmo(config) else "input_layernorm"]
    parts += [f"self_attn.{name}_proj" for name in "qkvo"]
    parts += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    parts += ["self_attn.q_norm", "self_attn.k_norm"] if config["model_type"] != "llama" else []
    angles = np.arange(len(tokens), dtype=np.float32)[:, None] * _rope_frequencies(config)
    layer = jax.jit(functools.partial(_layer, config))
    with jax.default_matmul_precision("highest"):
        embeddings = take("model.embed_tokens.weight")
        hidden = embeddings[tokens]
        for number in range(config["num_hidden_layers"]):
            weights = {part: take(f"model.layers.{number}.{part}.weight") for part in parts}
            slides = _is_olmo(config) and config["layer_types"][number] == "sliding_attention"
            hidden = layer(
                weights, hidden, angles, config["sliding_window"] if slides else len(tokens)
            )
        head = embeddings if config["tie_word_embeddings"] else take("lm_head.weight")
        logits = _rms_norm(config, hidden, take("model.norm.weight")) @ head.T
    if unread:
        raise PinfoldError(f"The export has weights that no layer uses: {', '.join(unread)}.")
    return np.asarray(logits)


def _is_olmo(config: dict[str, Any]) -> bool:
    return bool(config["model_type"] == "olmo3")


def _weight_files(folder: Path) -> dict[str, Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return {
            name: folder / f for name, f in json.loads(index.read_bytes())["weight_map"].items()
        }
    with safe_open(folder / "model.safetensors", "numpy") as file:
        return dict.fromkeys(file.keys(), folder / "model.safetensors")


def _rope_frequencies(config: dict[str, Any]) -> Array:
    # The spelling of transformers 4, with its defaults; that of 5 must say the same.
    rope = (config.get("rope_scaling") or {"rope_type": "default"}) | {
        "rope_theta": config.get("rope_theta", 10_000.0)
    }
    if rope != config.get("rope_parameters"):
        raise PinfoldError("transformers 4 and 5 would read different RoPE settings in the export.")
    size = config["head_dim"]
    frequencies = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
    if rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        unscaled = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= unscaled + (1 - unscaled) / rope["factor"]
    return frequencies.astype(np.float32)


def _rms_norm(config: dict[str, Any], x: Array, gain: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"]) * gain


def _layer(
    config: dict[str, Any], weights: dict[str, Array], hidden: Array, angles: Array, window: Array
) -> Array:
    length, size = len(hidden), config["head_dim"]
    behind = jnp.arange(length)[:, None] - jnp.arange(length)

    def norm(x: Array, name: str, if_olmo: bool) -> Array:
        return (
            _rms_norm(config, x, weights[name])
            if name in weights and if_olmo == _is_olmo(config)
            else x
        )

    normed = norm(hidden, "input_layernorm", if_olmo=False)

    def heads(name: str, count: int) -> Array:
        x = norm(
            normed @ weights[f"self_attn.{name}_proj"].T, f"self_attn.{name}_norm", if_olmo=True
        )
        x = norm(
            x.reshape(length, count, size).swapaxes(0, 1), f"self_attn.{name}_norm", if_olmo=False
        )
        if name != "v":
            first, second = jnp.split(x, 2, -1)
            cos, sin = jnp.cos(angles), jnp.sin(angles)
            x = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
        return jnp.repeat(x, config["num_attention_heads"] // count, 0)

    def attend(head: tuple[Array, Array, Array]) -> Array:
        query, key, value = head
        scores = jnp.where((behind >= 0) & (behind < window), query @ key.T / size**0.5, -jnp.inf)
        return jax.nn.softmax(scores) @ value

    query = heads("q", config["num_attention_heads"])
    key, value = (heads(name, config["num_key_value_heads"]) for name in "kv")
    attended = jax.lax.map(attend, (query, key, value)).swapaxes(0, 1).reshape(length, -1)
    hidden += norm(
        attended @ weights["self_attn.o_proj"].T, "post_attention_layernorm", if_olmo=True
    )
    normed = norm(hidden, "post_attention_layernorm", if_olmo=False)
    gate, up = (normed @ weights[f"mlp.{name}_proj"].T for name in ("gate", "up"))
    mixed = (jax.nn.silu(gate) * up) @ weights["mlp.down_proj"].T
    return hidden + norm(mixed, "post_feedforward_layernorm", if_olmo=True)

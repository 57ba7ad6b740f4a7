"""Running an export as transformers would, from its files alone, in NumPy.

This shares no code with the trainer or the writer. A fault in how they name, order or describe
weights would cancel out in a round trip through their own loader; here it shows.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from pinfold.machine import usable_cores
from pinfold.spec.errors import PinfoldError

Array = Any
_QUERIES_AT_ONCE = 256


def reference_logits(folder: Path, tokens: Array, places: Array = slice(None)) -> Array:
    """Compute an export's logits, loading one layer at a time so that a large model fits."""
    config = json.loads((folder / "config.json").read_bytes())
    unread = _weight_files(folder)

    def take(name: str) -> Array:
        if name not in unread:
            raise PinfoldError(f"The export lacks the weight {name}.")
        with safe_open(unread.pop(name), "numpy") as file:
            return file.get_tensor(name)

    parts = ["post_attention_layernorm"]
    parts += ["post_feedforward_layernorm" if _is_olmo(config) else "input_layernorm"]
    parts += [f"self_attn.{name}_proj" for name in "qkvo"]
    parts += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    parts += [
        f"self_attn.{name}_norm" for name in "qk" if config["model_type"] in ("qwen3", "olmo3")
    ]
    biases = [f"self_attn.{name}_proj.bias" for name in "qkv" if config["model_type"] == "qwen2"]
    angles = np.arange(len(tokens), dtype=np.float32)[:, None] * _rope_frequencies(config)
    embeddings = take("model.embed_tokens.weight")
    hidden = embeddings[tokens]
    head = embeddings if config["tie_word_embeddings"] else None
    del embeddings
    for number in range(config["num_hidden_layers"]):
        weights = {part: take(f"model.layers.{number}.{part}.weight") for part in parts}
        weights |= {name: take(f"model.layers.{number}.{name}") for name in biases}
        slides = _is_olmo(config) and config["layer_types"][number] == "sliding_attention"
        slides = slides or config["model_type"] == "mistral"
        window = (slides and config["sliding_window"]) or len(tokens)
        hidden = _layer(config, weights, hidden, angles, window)
        del weights
    head = take("lm_head.weight") if head is None else head
    logits = _rms_norm(config, hidden[places], take("model.norm.weight")) @ head.T
    if unread:
        raise PinfoldError(f"The export has weights that no layer uses: {', '.join(unread)}.")
    return logits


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
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"]) * gain


def _layer(
    config: dict[str, Any], weights: dict[str, Array], hidden: Array, angles: Array, window: int
) -> Array:
    length, size = len(hidden), config["head_dim"]

    def norm(x: Array, name: str, if_olmo: bool) -> Array:
        return (
            _rms_norm(config, x, weights[name])
            if name in weights and if_olmo == _is_olmo(config)
            else x
        )

    normed = norm(hidden, "input_layernorm", if_olmo=False)

    def heads(name: str, count: int) -> Array:
        projection = f"self_attn.{name}_proj"
        x = normed @ weights[projection].T + weights.get(f"{projection}.bias", 0)
        x = norm(x, f"self_attn.{name}_norm", if_olmo=True)
        x = norm(
            x.reshape(length, count, size).swapaxes(0, 1), f"self_attn.{name}_norm", if_olmo=False
        )
        if name != "v":
            first, second = np.split(x, 2, -1)
            cos, sin = np.cos(angles), np.sin(angles)
            x = np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
        return np.repeat(x, config["num_attention_heads"] // count, 0)

    query = heads("q", config["num_attention_heads"])
    key, value = (heads(name, config["num_key_value_heads"]) for name in "kv")
    attended = _attention(query, key, value, window).swapaxes(0, 1).reshape(length, -1)
    hidden += norm(
        attended @ weights["self_attn.o_proj"].T, "post_attention_layernorm", if_olmo=True
    )
    normed = norm(hidden, "post_attention_layernorm", if_olmo=False)
    gate, up = (normed @ weights[f"mlp.{name}_proj"].T for name in ("gate", "up"))
    mixed = (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ weights["mlp.down_proj"].T
    return hidden + norm(mixed, "post_feedforward_layernorm", if_olmo=True)


def _attention(query: Array, key: Array, value: Array, window: int) -> Array:
    """Compute causal attention over arrays that are heads x positions x size."""
    length, size = query.shape[1:]
    attended = np.empty_like(query)

    def attend(head: int) -> None:
        for start in range(0, length, _QUERIES_AT_ONCE):
            end = min(length, start + _QUERIES_AT_ONCE)
            behind = np.arange(start, end)[:, None] - np.arange(end)
            scores = query[head, start:end] @ key[head, :end].T / size**0.5
            scores[(behind < 0) | (behind >= window)] = -np.inf
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            attended[head, start:end] = shares @ value[head, :end] / shares.sum(-1, keepdims=True)

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(attend, range(len(query))))
    return attended

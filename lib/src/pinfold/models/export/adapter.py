"""A LoRA adapter: merged into its base, and in PEFT's format."""

from collections.abc import Collection
from typing import Any

import numpy as np

from pinfold.models.export.tensors import LazyWeights, Weights, picked, shapes_of
from pinfold.spec.lora import Lora
from pinfold.spec.paths import has_revision


def split_adapter(weights: Weights) -> tuple[Weights, Weights]:
    base = picked(weights, (name for name in weights if ".lora_" not in name))
    return base, {name: weights[name] for name in weights if name not in base}


def merged(
    base: Weights, adapter: Weights, lora: Lora, transposed: Collection[str] = ()
) -> Weights:
    """Return the base weights with the adapter added, each computed when it is asked for.

    `transposed` names the weights that are stored with their inputs first, as GPT-2's are.
    """

    def merge(name: str) -> Any:
        a, b = (adapter.get(name.replace(".weight", f".lora_{side}.weight")) for side in "AB")
        if a is None or b is None:
            return base[name]
        change = np.float32(lora.scale) * np.asarray(b) @ np.asarray(a)
        return np.asarray(base[name], np.float32) + (change.T if name in transposed else change)

    return LazyWeights(shapes_of(base), merge)


def peft_weights(adapter: Weights) -> Weights:
    return {f"base_model.model.{name}": array for name, array in adapter.items()}


def peft_config(lora: Lora, base: str, adapter: Weights, is_native: bool) -> dict[str, Any]:
    name, _, revision = base.removeprefix("hf://").partition("@")
    on_hub = has_revision(base) and "/" not in revision
    adapted = [key.partition(".lora_")[0] for key in adapter if ".lora_" in key]
    # Whole names, since another family may reuse a short name for a module with no adapter.
    modules = [f"{target}_proj" for target in lora.targets] if is_native else adapted
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name if on_hub else base,
        "revision": revision if on_hub else None,
        "r": lora.rank,
        "lora_alpha": lora.alpha or lora.rank,
        "lora_dropout": lora.dropout or 0.0,
        "bias": "none",
        "target_modules": list(dict.fromkeys(modules)),
        "inference_mode": True,
    }

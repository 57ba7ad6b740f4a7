"""A LoRA adapter in PEFT's format, merged into a copy of its base model."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from pinfold.data.sources.files import reading
from pinfold.models.export.tensors import LazyWeights, write_tensors
from pinfold.models.pretrained import Pretrained
from pinfold.models.tensors import Tensors
from pinfold.spec.errors import InputError
from pinfold.store.location import Location

_PREFIX = "base_model.model."
_VARIANTS = (
    *("use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "layer_replication"),
    *("alora_invocation_tokens", "target_parameters", "arrow_config"),
)
"""PEFT's settings under which an adapter is not just a scaled product that is added."""
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def merge_adapter(base: Pretrained, path: str, folder: Path) -> None:
    """Write the base's config, and its weights with the adapter added, into a folder."""
    location = Location.parse(path)
    with reading(f"the adapter {path}"):
        config = json.loads((location / "adapter_config.json").read())
        rank, alpha = config["r"], config["lora_alpha"]
    unsupported = [name for name in _VARIANTS if config.get(name)]
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
        unsupported.append(f"init_lora_weights {config['init_lora_weights']}")
    if unsupported:
        raise _not_plain(path, f"it has {unsupported[0]}")
    base.check_tensors()
    adapter, shapes = Tensors([location / "adapter_model.safetensors"]), base.tensors.shapes
    scale = np.float32(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    is_transposed = bool(config.get("fan_in_fan_out"))
    changed = _changed_weights(adapter, base, is_transposed, path)

    whole = (shapes[name] for name, key in changed.items() if ".lora_A." not in key)
    has_table = (base.model.vocab_size, base.model.width) in whole
    # PEFT then trains a copy for the input alone, and the head keeps the base's table.
    is_copied = config.get("modules_to_save") and not config.get("ensure_weight_tying")
    if has_table and is_copied and not base.tensors.has_own_head:
        raise _not_plain(path, "its modules_to_save unties the embeddings from the head")

    def merged(name: str) -> Any:
        if (key := changed.get(name)) is None:
            return base.tensors.float32(name)
        if ".lora_A." not in key:  # A whole table that was trained.
            return adapter.float32(key)
        change = scale * adapter.float32(key.replace(".lora_A.", ".lora_B.")) @ adapter.float32(key)
        return base.tensors.float32(name) + (change.T if is_transposed else change)

    write_tensors(LazyWeights(shapes, merged), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(base.config))
    (folder / "generation_config.json").write_text(json.dumps(base.generation))


def _changed_weights(
    adapter: Tensors, base: Pretrained, is_transposed: bool, path: str
) -> dict[str, str]:
    """Map each weight that an adapter changes to its `lora_A`, or to the tensor in its place."""
    changed, shapes = {}, base.tensors.shapes
    for key, shape in adapter.shapes.items():
        if key.endswith(".lora_B.weight"):
            continue
        name = key.removeprefix(_PREFIX).replace(".lora_A.", ".")
        # Older files, such as GPT-2's, leave out the name of the model's outer module.
        name = name if name in shapes else name.partition(".")[2]
        if ".lora_A." in key:
            outputs = adapter.shapes.get(key.replace(".lora_A.", ".lora_B."), ())[:1]
            shape = (*outputs, *shape[1:])[:: -1 if is_transposed else 1]
        if shapes.get(name) != shape:
            raise _not_plain(path, f"its tensor {key} fits no weight of {base.path}")
        changed[name] = key
    return changed


def _not_plain(path: str, why: str) -> InputError:
    return InputError(
        f"The adapter {path} cannot be added to this model: {why}. Give the model that it was "
        "trained on, or sample a merged model, as a run's export and `merge_and_unload` make."
    )

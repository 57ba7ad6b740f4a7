"""Writing a model as files that transformers 4 and 5 both read the same way."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.numpy import save_file

from pinfold.data.tokenizer import Tokenizer
from pinfold.spec.model import Transformer
from pinfold.spec.run import Run

MAX_SHARD_BYTES = 5 * 10**9
_CLASSES = {"qwen3": "Qwen3ForCausalLM", "llama": "LlamaForCausalLM"}


def write_export(folder: Path, run: Run, tokenizer: Tokenizer, weights: Mapping[str, Any]) -> None:
    token_ids = {f"{role}_token_id": tokenizer.special_id(role) for role in ("bos", "eos")}
    token_ids["pad_token_id"] = tokenizer.pad_id
    _write_json(folder / "config.json", model_config(run.model, run.train.seq_len) | token_ids)
    _write_json(folder / "generation_config.json", token_ids)
    _write_tokenizer(folder, tokenizer, run.train.seq_len)
    _write_weights(folder, weights)


def model_config(model: Transformer, seq_len: int) -> dict[str, Any]:
    scaling = model.rope_scaling and {
        "rope_type": "llama3",
        "factor": model.rope_scaling.factor,
        "low_freq_factor": model.rope_scaling.low_frequency,
        "high_freq_factor": model.rope_scaling.high_frequency,
        "original_max_position_embeddings": model.rope_scaling.original_length,
    }
    return {
        "architectures": [_CLASSES[model.architecture]],
        "model_type": model.architecture,
        "vocab_size": model.vocab_size,
        "hidden_size": model.width,
        "intermediate_size": model.mlp_width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.effective_kv_heads,
        "head_dim": model.effective_head_size,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": model.norm_eps,
        "tie_word_embeddings": model.tie_embeddings,
        "max_position_embeddings": seq_len,
        # Each of these has two spellings. transformers 4 ignores the newer, and then quietly
        # falls back to theta 10,000 with no scaling.
        "rope_theta": model.rope_theta,
        "rope_scaling": scaling,
        "rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": model.rope_theta},
        "torch_dtype": "float32",
        "dtype": "float32",
    }


def _write_tokenizer(folder: Path, tokenizer: Tokenizer, seq_len: int) -> None:
    tokenizer.backend.save(str(folder / "tokenizer.json"))
    config: dict[str, Any] = {
        # The one name under which both versions load tokenizer.json just as it is.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": token for role, token in tokenizer.special_tokens.items()},
    }
    if tokenizer.chat_template:
        config["chat_template"] = tokenizer.chat_template
    if isinstance(tokenizer.chat_template, str):
        (folder / "chat_template.jinja").write_text(tokenizer.chat_template, "utf-8")
    _write_json(folder / "tokenizer_config.json", config)


def _write_weights(folder: Path, weights: Mapping[str, Any]) -> None:
    split = split_state_dict_into_shards_factory(
        dict(weights),
        get_storage_size=lambda array: int(array.nbytes),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MAX_SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        # safetensors writes an array's memory as it lies, so a transposed view must be copied.
        arrays = {name: np.ascontiguousarray(weights[name]) for name in names}
        save_file(arrays, folder / file, metadata={"format": "pt"})
        (folder / file).chmod((folder / "config.json").stat().st_mode)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", "utf-8")

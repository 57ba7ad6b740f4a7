"""Writing a model as files that transformers 4 and 5 both read the same way."""

import contextlib
import json
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from huggingface_hub import split_state_dict_into_shards_factory

from pinfold.data.chat.formatting import Chat
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.models.description import DESCRIPTION_FOLDER, Description, fingerprints_of
from pinfold.models.export.adapter import merged, peft_config, peft_weights, split_adapter
from pinfold.models.export.tensors import float32_bytes, picked, shapes_of, write_tensors
from pinfold.models.pretrained import Pretrained
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.model import EMBEDDINGS, HEAD, Transformer
from pinfold.store.location import Location

MAX_SHARD_BYTES = 5 * 10**9
ADAPTER, BASE = "adapter", "base"
"""Subfolders of an export. The base is written only if it is random, and so exists nowhere else."""


class Foreign(Protocol):
    """A family that only transformers knows, as the engine that built it describes it."""

    transposed: Collection[str]
    tables: Collection[str]
    """The names of the embeddings' and the head's weights."""

    def as_stored(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the weights under the names and in the shapes that the family's files have."""

    def config(self) -> dict[str, Any]: ...

    def logits_from(self, folder: Path, tokens: Any, places: Any) -> Any: ...


def write_export(
    folder: Path,
    run: Run,
    tokenizer: Tokenizer,
    weights: Mapping[str, Any],
    home: str = "",
    foreign: Foreign | None = None,
) -> None:
    """Write a model's export into `folder`. `home` is where that folder will end up.

    An adapter among the weights is merged into them, and also saved by itself.
    """
    if lora := run.adapter:
        base, adapter = split_adapter(weights)
        if not run.model.weights:
            (folder / BASE).mkdir()
            _write_model(folder / BASE, run, tokenizer, base, foreign)
        (folder / ADAPTER).mkdir()
        config = peft_config(
            lora, run.model.weights or f"{home or folder}/{BASE}", adapter, not foreign
        )
        _write_json(folder / ADAPTER / "adapter_config.json", config)
        names = foreign.tables if foreign else (EMBEDDINGS, HEAD)
        tables = {name: base[name] for name in names if name in base and lora.embeddings}
        file = folder / ADAPTER / "adapter_model.safetensors"
        write_tensors(peft_weights({**adapter, **tables}), file)
        weights = merged(base, adapter, lora, foreign.transposed if foreign else ())
    _write_model(folder, run, tokenizer, weights, foreign)


def _write_model(
    folder: Path,
    run: Run,
    tokenizer: Tokenizer,
    weights: Mapping[str, Any],
    foreign: Foreign | None,
) -> None:
    start = Pretrained(run.model.weights) if run.model.weights else None
    # Tuning on short rows does not shorten what a model can read.
    length = max(run.train.seq_len, start.config.get("max_position_embeddings", 0) if start else 0)
    stops = [tokenizer.eos_id, *(start.stop_ids if start else ()), *_end_of_turn(run, tokenizer)]
    token_ids = {
        "bos_token_id": tokenizer.special_id("bos"),
        "eos_token_id": sorted(set(stops)) if len(set(stops)) > 1 else stops[0],
        "pad_token_id": tokenizer.pad_id,
    }
    sampling = dict(start.generation if start else {})
    for stale in ("_from_model_config", "transformers_version"):
        sampling.pop(stale, None)
    if foreign:
        # A foreign family keeps its own padding id, which is part of some models.
        config, weights = foreign.config(), foreign.as_stored(weights)
        config |= token_ids | {"pad_token_id": config.get("pad_token_id")}
    else:
        config = model_config(run.model, length) | token_ids
    _write_weights(folder, weights)
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", sampling | token_ids)
    write_tokenizer(folder, tokenizer, run.data.chat_template or tokenizer.chat_template, length)


def describe_checkpoint(
    checkpoint: Location, run: Run, weights_sha256: str, files: Iterable[str]
) -> None:
    """Add what sampling needs to a checkpoint of the experiment's own JAX model.

    `files` are the experiment's modules in the run's id.
    """
    # The paths of a function's inputs are this machine's, and nothing else could supply them.
    if not run.jax or run.jax.declares_anything:
        return
    tokenizer, length = Tokenizer.of(run.data), run.train.seq_len
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        template = run.data.chat_template or tokenizer.chat_template
        write_tokenizer(Path(scratch), tokenizer, template, length)
        for file in Path(scratch).iterdir():
            (checkpoint / DESCRIPTION_FOLDER / file.name).write(file.read_bytes())
    code = fingerprints_of(file.removesuffix(".py") for file in files)
    Description(run.model, run.jax, length, weights_sha256, code).write(checkpoint)


def _end_of_turn(run: Run, tokenizer: Tokenizer) -> list[int]:
    # A language model's tokenizer may have no template, or one that it never trained with.
    with contextlib.suppress(InputError):
        return sorted(Chat(tokenizer, run.data.chat_template).frame.closing_ids)
    return []


def model_config(model: Transformer, seq_len: int) -> dict[str, Any]:
    scaling = model.rope_scaling and {
        "rope_type": "llama3",
        "factor": model.rope_scaling.factor,
        "low_freq_factor": model.rope_scaling.low_frequency,
        "high_freq_factor": model.rope_scaling.high_frequency,
        "original_max_position_embeddings": model.rope_scaling.original_length,
    }
    windows = {"layer_types": model.layer_types, "sliding_window": model.sliding_window or seq_len}
    return {
        **(windows if model.architecture == "olmo3" else {}),
        **({"sliding_window": model.sliding_window} if model.architecture == "mistral" else {}),
        "architectures": [f"{model.architecture.capitalize()}ForCausalLM"],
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


def write_tokenizer(folder: Path, tokenizer: Tokenizer, template: object, seq_len: int) -> None:
    tokenizer.backend.save(str(folder / "tokenizer.json"))
    config: dict[str, Any] = {
        # The one name under which both versions load tokenizer.json just as it is.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": token for role, token in tokenizer.special_tokens.items()},
        **({"split_special_tokens": True} if tokenizer.splits_special_tokens else {}),
    }
    if template:
        config["chat_template"] = template
    if isinstance(template, str):
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    _write_json(folder / "tokenizer_config.json", config)


def _write_weights(folder: Path, weights: Mapping[str, Any]) -> None:
    split = split_state_dict_into_shards_factory(
        shapes_of(weights),
        get_storage_size=float32_bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MAX_SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensors(picked(weights, names), folder / file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", "utf-8")

"""Writing a model of a native family in llama.cpp's format, one tensor at a time."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from pinfold.inference.model import Model
from pinfold.nodes.evaluate.spec import check_llama_cpp_takes
from pinfold.spec.errors import InputError
from pinfold.spec.model import RopeScaling, Transformer


def write_gguf(model: Model, file: Path) -> None:
    gguf, shape, stored = _gguf(), model.shape, model.weights.tensors
    check_llama_cpp_takes(shape, model.seq_len)
    model.weights.check_tensors()
    family = "llama" if shape.architecture == "mistral" else shape.architecture
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], shape.layers)
    writer = gguf.GGUFWriter(file, family, use_temp_file=True)
    _describe(writer, model)
    for name in shape.tensors:
        tensor, kind = stored.float32(name), gguf.GGMLQuantizationType.F32
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its RoPE turns neighbouring values together, and transformers' turns the two halves.
            halves = tensor.reshape(-1, 2, shape.effective_head_size // 2, shape.width)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if model.dtype == "bfloat16" and tensor.ndim == 2:
            kind = gguf.GGMLQuantizationType.BF16
        known_as = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(known_as, gguf.quantize(tensor, kind), raw_dtype=kind)
    if shape.rope_scaling:
        writer.add_tensor("rope_freqs.weight", _rope_divisors(shape, shape.rope_scaling))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: Any, model: Model) -> None:
    shape = model.shape
    writer.add_context_length(model.seq_len + 1)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.effective_kv_heads)
    writer.add_key_length(shape.effective_head_size)
    writer.add_value_length(shape.effective_head_size)
    writer.add_rope_dimension_count(shape.effective_head_size)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    # Only ids go to the server and back, so numbers stand for the tokens. Any tokenizer then
    # works, and the server never holds a token back for being part of a character.
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"[{number}]" for number in range(shape.vocab_size)])
    writer.add_eos_token_id(model.tokenizer.eos_id)
    writer.add_add_bos_token(False)


def _rope_divisors(shape: Transformer, scaling: RopeScaling) -> Any:
    """Return what Llama 3's scaling divides each frequency by."""
    size = shape.effective_head_size
    turns = scaling.original_length * shape.rope_theta ** (-np.arange(0, size, 2) / size) / math.tau
    band = scaling.high_frequency - scaling.low_frequency
    kept = np.clip((turns - scaling.low_frequency) / band, 0, 1)
    return (1 / ((1 - kept) / scaling.factor + kept)).astype(np.float32)


def _gguf() -> Any:
    try:
        import gguf
    except ImportError:
        raise InputError(
            "The engine llama.cpp needs gguf. Add pinfold[llama-cpp] to the dependencies, and run "
            "`uv run pinfold lock`."
        ) from None
    return gguf

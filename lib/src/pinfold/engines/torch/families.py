"""Building and adapting any causal language model that transformers has."""

import re
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from pinfold.engines.torch.configs import config_of
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.lora import PROJECTIONS, Lora
from pinfold.spec.model import Transformer

transformers.logging.disable_progress_bar()


def from_config(shape: Transformer, seq_len: int, lora: Lora | None = None) -> Any:
    model = _built(config_of(shape, seq_len))
    if lora:
        adapt(model, lora)
    return model


def empty_model(shape: Transformer, seq_len: int, lora: Lora | None = None) -> Any:
    """Build a model on the `meta` device, where its tensors have shapes and no memory."""
    with torch.device("meta"):
        return from_config(shape, seq_len, lora)


def empty_model_of(config: Any) -> Any:
    with torch.device("meta"):
        return _built(config)


def _built(config: Any) -> Any:
    if hasattr(config, "rescale_every"):
        # To evaluate, RWKV would divide its weights in place, and so spoil a checkpoint.
        config.rescale_every = 0
    return _with_its_cap(AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def adapt(model: Any, lora: Lora) -> None:
    """Add LoRA adapters to a model in place, and freeze its other weights."""
    import peft

    head = model.get_output_embeddings()
    linear = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not head
        and _is_plain(model, name)
    }
    if (targets := lora.resolved().targets) != PROJECTIONS:
        ends = {name: name.rpartition(".")[2].removesuffix("_proj") for name in linear}
        known = {name.rpartition(".")[2]: end for name, end in ends.items()}
        wanted = {target.removesuffix("_proj") for target in targets}
        if (target := min(wanted - set(ends.values()), default=None)) is not None:
            raise InputError(f"lora.targets has no {target!r}. {list_choices(target, known)}")
        linear = {name: module for name, module in linear.items() if ends[name] in wanted}
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or lora.rank,
        lora_dropout=lora.dropout or 0.0,
        # PEFT takes a list's names for endings, and maps some of them onto fused experts.
        target_modules="|".join(map(re.escape, linear)),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )
    peft.inject_adapter_in_model(config, model)
    for table in tables_of(model).values() if lora.embeddings else ():
        table.requires_grad_(True)


def _is_plain(model: Any, name: str) -> bool:
    """Return whether a linear layer can take an adapter.

    A router returns more than its product, and a state-space layer fuses its output projection.
    """
    owner, _, last = name.rpartition(".")
    is_fused = last == "out_proj" and hasattr(model.get_submodule(owner), "A_log")
    return not (is_fused or "Router" in type(model.get_submodule(name)).__name__)


def plain_name(name: str) -> str:
    """Return a parameter's name without the parts that PEFT inserts."""
    return re.sub(r"\.base_layer(?=\.)|(?<=\.lora_[AB])\.default", "", name)


def tables_of(model: Any) -> dict[str, Any]:
    """Return the weights of the embeddings and of the head, by name."""
    modules = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    ids = {id(parameter) for module in modules for parameter in module.parameters()}
    return {name: tensor for name, tensor in model.named_parameters() if id(tensor) in ids}


def transposed_in(model: Any) -> set[str]:
    names = (name for name, module in model.named_modules() if isinstance(module, Conv1D))
    return {plain_name(f"{name}.weight") for name in names}


def _with_its_cap(model: Any) -> Any:
    """Use eager attention if scores are capped, as Gemma 2's are. The default ignores the cap."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    return model

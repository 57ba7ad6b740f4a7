"""Building, adapting and saving any causal language model that transformers has."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from pinfold.engines.torch.configs import config_of, shape_of
from pinfold.models.export.writer import MAX_SHARD_BYTES
from pinfold.models.pretrained import Pretrained
from pinfold.spec.errors import InputError, PinfoldError, list_choices
from pinfold.spec.lora import PROJECTIONS, Lora
from pinfold.spec.model import Transformer

transformers.logging.disable_progress_bar()


def from_config(shape: Transformer, seq_len: int) -> Any:
    config = config_of(shape, seq_len)
    return _with_its_cap(AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def from_weights(shape: Transformer, seq_len: int, path: str) -> Any:
    pretrained = Pretrained(path)
    pretrained.check_tensors()
    stored = shape_of(pretrained.config)["vocab_size"]
    config = config_of(shape.replace(vocab_size=stored), seq_len)
    # A folder of the weights alone, so that transformers follows nothing else that lies there.
    with pretrained.weight_files() as files, tempfile.TemporaryDirectory(prefix="pinfold-") as name:
        config.save_pretrained(name)
        for file in files:
            Path(name, file.name).symlink_to(file)
        if index := pretrained.index:
            Path(name, "model.safetensors.index.json").write_text(json.dumps(index))
        model, problems = _load(name, config=config, ignore_mismatched_sizes=True)
    if problems:
        raise InputError(
            f"{path} is not the model that the run describes: {problems}. Correct the config, or "
            "save the model again with `save_pretrained`."
        )
    if shape.vocab_size != stored:
        model.resize_token_embeddings(shape.vocab_size, mean_resizing=False)
        # A new token starts as the mean of the others, which hardly moves their probabilities.
        for table in tables_of(model).values():
            table.data[stored:] = table.data[:stored].mean(0)
    return model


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


class ForeignFamily:
    """The exporter of a family that only transformers knows.

    transformers writes the files, and reads them back into a new model.
    """

    def __init__(self, shape: Transformer, seq_len: int) -> None:
        self._shape, self._seq_len = shape, seq_len
        empty = self._empty()
        self.transposed, self.tables = transposed_in(empty), list(tables_of(empty))

    def save(self, folder: Path, weights: Mapping[str, Any]) -> dict[str, Any]:
        model = self._empty()
        tensors = {name: torch.from_numpy(np.asarray(array)) for name, array in weights.items()}
        model.load_state_dict(tensors, strict=False, assign=True)
        model.tie_weights()
        model.save_pretrained(folder, max_shard_size=MAX_SHARD_BYTES)
        for file in folder.glob("*.safetensors"):
            file.chmod(folder.stat().st_mode & 0o666)
        # Keep the original config's keys: the version that wrote them may read no others.
        return (self._shape.config or {}) | dict(json.loads((folder / "config.json").read_bytes()))

    def logits_from(self, folder: Path, tokens: Any, places: Any) -> Any:
        # An adapter's folder within it is not the model's, and is left alone.
        model, problems = _load(folder)
        if problems:
            raise PinfoldError(f"transformers cannot load the export: {problems}.")
        with torch.no_grad():
            return model(torch.tensor(tokens, dtype=torch.int64)[None]).logits[0].numpy()[places]

    def _empty(self) -> Any:
        with torch.device("meta"):
            return from_config(self._shape, self._seq_len)


def _load(folder: str | Path, **options: Any) -> tuple[Any, str]:
    """Load a model, and return it with a description of any tensors that did not match.

    transformers drops the tensors that it does not expect, and makes up those that it lacks.
    """
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, local_files_only=True, output_loading_info=True, **options
    )
    listed = {kind: sorted(map(str, items))[:3] for kind, items in report.items() if items}
    return _with_its_cap(model), "; ".join(
        f"{kind.replace('_', ' ')} {', '.join(items)}" for kind, items in listed.items()
    )


def _with_its_cap(model: Any) -> Any:
    """Use eager attention if scores are capped, as Gemma 2's are. The default ignores the cap."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    return model

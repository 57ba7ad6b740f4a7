"""Converting between a `Transformer` and transformers' config, whose keys vary by family."""

import copy
import inspect
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pinfold.models.export.writer import model_config
from pinfold.spec.errors import InputError, brief, close_choice
from pinfold.spec.model import Transformer
from pinfold.store.documents import Document
from pinfold.store.records import SettingsJson

_KEYS = {
    "layers": ("decoder_layers", "num_hidden_layers", "num_layers"),
    "width": ("hidden_size", "d_model"),
    "mlp_width": ("intermediate_size", "n_inner", "decoder_ffn_dim", "ffn_dim", "ffn_hidden_size"),
    "heads": ("decoder_attention_heads", "num_attention_heads"),
    "kv_heads": ("num_key_value_heads",),
    "head_size": ("head_dim",),
    "vocab_size": ("vocab_size",),
}


class _Family:
    def __init__(self, model_type: str) -> None:
        if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise InputError(
                f"transformers {transformers.__version__} has no causal language model of the type "
                f"{brief(model_type)}, and pinfold runs no remote code. "
                f"{close_choice(model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)}"
            )
        self.kind = transformers.CONFIG_MAPPING[model_type]
        self.usual = self.text_of(self.kind())
        taken = inspect.signature(type(self.usual).__init__).parameters
        spelled = {
            setting: [self.usual.attribute_map.get(key, key) for key in keys]
            for setting, keys in _KEYS.items()
        }
        self.keys = {
            setting: matches[0]
            for setting, keys in spelled.items()
            if (matches := [key for key in keys if key in taken and self._is_a_count(key)])
        }

    def text_of(self, config: Any) -> Any:
        """Return the language model's config, which is nested if the model also sees images."""
        return config.text_config if self._is_nested else config

    def text_in(self, raw: Document) -> Document:
        if self._is_nested:
            raw["text_config"] = raw.get("text_config") or {}
        return raw["text_config"] if self._is_nested else raw

    def spellings(self, key: str) -> list[str]:
        return [key, *(name for name, target in self.usual.attribute_map.items() if target == key)]

    @property
    def _is_nested(self) -> bool:
        return "text_config" in self.kind.sub_configs

    def _is_a_count(self, key: str) -> bool:
        return isinstance(getattr(self.usual, key, None), int | None)


def shape_of(raw: Document) -> SettingsJson:
    """Convert a `config.json` to a `Transformer`'s settings, with all other keys in `config`."""
    family, rest = _Family(str(raw.get("model_type"))), copy.deepcopy(raw)
    whole = family.kind.from_dict(copy.deepcopy(raw))
    sizes = {name: getattr(family.text_of(whole), key) for name, key in family.keys.items()}
    shape = {name: value for name, value in sizes.items() if isinstance(value, int) and value > 0}
    for key in (spelling for name in shape for spelling in family.spellings(family.keys[name])):
        family.text_in(rest).pop(key, None)
    rest.pop("tie_word_embeddings", None)
    family.text_in(rest).pop("tie_word_embeddings", None)
    return {
        **_stand_ins(shape.get("width", 1)),
        **shape,
        "architecture": rest.pop("model_type"),
        "tie_embeddings": bool(getattr(whole, "tie_word_embeddings", False)),
        "config": rest,
    }


def config_of(model: Transformer, seq_len: int) -> Any:
    if model.is_native:
        # With a padding id, its embedding would get no gradient, as it does on Levanter.
        raw = model_config(model, seq_len) | {"pad_token_id": None}
        return transformers.CONFIG_MAPPING[model.architecture].from_dict(raw)
    family, raw = _Family(model.architecture), copy.deepcopy(model.config or {})
    text, stand_ins = family.text_in(raw), _stand_ins(model.width)
    implied = {"kv_heads": model.effective_kv_heads, "head_size": model.effective_head_size}
    for name in _KEYS:
        value, key = model.get(name), family.keys.get(name)
        is_unset = value in (None, stand_ins.get(name))
        if key is None or text.keys() & set(family.spellings(key)):
            if not is_unset:
                why = (
                    f"model.config has {key}" if key else f"a {model.architecture} has no such size"
                )
                usual = str(stand_ins.get(name)).lower()
                raise InputError(f"model.{name} would be ignored, as {why}. Set it to {usual}.")
        elif value is not None or getattr(family.usual, key) is not None:
            text[key] = value or implied[name]
    raw["tie_word_embeddings"] = text["tie_word_embeddings"] = model.tie_embeddings
    if not model.weights:  # The default padding id is a real token here, and would get no gradient.
        text.setdefault("pad_token_id", None)
    return family.kind.from_dict(raw)


def _stand_ins(width: int) -> dict[str, int]:
    """Return placeholders for the sizes that a `Transformer` needs and a family may lack."""
    return {"layers": 1, "width": width, "mlp_width": 4 * width, "heads": 1}

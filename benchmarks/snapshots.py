"""A model's files in one folder, which is how the tools that we compare with take a model."""

from pathlib import Path

from pinfold.data.sources import hub
from pinfold.models.pretrained import Pretrained

_SMALL_FILES = (
    *("config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)


def snapshot(model: str) -> Path:
    """Download a model with its tokenizer, and return their folder in Hugging Face's cache."""
    for name in _SMALL_FILES:
        hub.download(model, name, required=False)
    with Pretrained(model).weight_files() as files:
        return files[0].parent

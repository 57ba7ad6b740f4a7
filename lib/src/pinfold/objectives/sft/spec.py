"""Supervised fine-tuning on chats, of all weights or of a LoRA adapter."""

from typing import Annotated, Literal

from pinfold.spec.base import Spec
from pinfold.spec.field_types import Range
from pinfold.spec.lora import Lora


class Sft(Spec):
    """Makes `data.train` and `data.validation` chats, with the loss on their replies alone."""

    section = "sft"

    lora: Lora | None = None
    """None trains every weight."""
    replies: Literal["all", "last"] = "all"
    holdout: Annotated[float, Range(above=0, below=1)] | None = None
    """Validate on this share of `data.train`, from its end."""
    long_transcripts: Literal["drop", "refuse"] = "drop"
    """For one of more than `train.seq_len` tokens."""

"""Direct preference optimization (Rafailov et al. 2023), of all weights or of a LoRA adapter."""

from typing import Annotated, Literal

from pinfold.spec.base import Spec
from pinfold.spec.field_types import Positive, Range
from pinfold.spec.lora import Lora
from pinfold.spec.paths import check_path


class Dpo(Spec):
    """Makes `data.train` and `data.validation` preference pairs, and a batch's rows pairs."""

    section = "dpo"

    beta: Positive = 0.1
    lora: Lora | None = None
    """None trains every weight."""
    reference: str | None = None
    """Without LoRA: other weights of the model's shape. Default: those that the run starts with."""
    holdout: Annotated[float, Range(above=0, below=1)] | None = None
    """Validate on this share of `data.train`, from its end."""
    one_per_prompt: bool = False
    """Validate on only the first pair of each prompt."""
    long_pairs: Literal["drop", "refuse"] = "drop"
    """For a pair with a transcript of more than `train.seq_len` tokens."""

    def _check(self) -> None:
        if self.reference is not None:
            check_path(self.reference, "dpo.reference")

"""Direct preference optimization (Rafailov et al. 2023), of all weights or of a LoRA adapter."""

from typing import Annotated, Literal, get_args

from pinfold.spec.base import Spec
from pinfold.spec.data import check_path
from pinfold.spec.errors import InputError
from pinfold.spec.kinds import Positive, Range
from pinfold.spec.model import Dimension, Transformer

Projection = Literal["q", "k", "v", "o", "gate", "up", "down"]


class Lora(Spec):
    """Adds `alpha / rank * B @ A` to each target (Hu et al. 2021). B starts at zero."""

    section = "dpo.lora"

    rank: Dimension = 16
    alpha: Positive | None = None
    """Default: the rank."""
    targets: tuple[Projection, ...] = get_args(Projection)

    def _check(self) -> None:
        if not self.targets:
            choices = ", ".join(get_args(Projection))
            raise InputError(f"dpo.lora.targets is empty. Choose from: {choices}.")

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    def parameters(self, model: Transformer) -> int:
        queries = model.heads * model.effective_head_size
        keys = model.effective_kv_heads * model.effective_head_size
        other_side = {"q": queries, "o": queries, "k": keys, "v": keys}
        sides = (model.width + other_side.get(name, model.mlp_width) for name in set(self.targets))
        return model.layers * self.rank * sum(sides)

    def resolved(self) -> "Lora":
        targets = [name for name in get_args(Projection) if name in self.targets]
        return self.replace(alpha=self.alpha or self.rank, targets=targets)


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
        if self.reference and self.lora:
            raise InputError(
                "With LoRA, the reference is the model that the run starts with. Set either "
                "dpo.reference or dpo.lora to none."
            )

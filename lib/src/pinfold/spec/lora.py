"""A LoRA adapter, which any objective can train in place of the model's weights."""

from typing import Annotated

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Positive, Range
from pinfold.spec.inventory import Parameter
from pinfold.spec.model import Dimension, Transformer

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")


class Lora(Spec):
    """Adds `alpha / rank * B @ A` to each target (Hu et al. 2021). B starts at zero."""

    section = "lora"

    rank: Dimension = 16
    alpha: Positive | None = None
    """Default: the rank."""
    targets: tuple[str, ...] = PROJECTIONS
    """Default: every linear layer but the head. Another family's go by their modules' names."""
    dropout: Annotated[float, Range(at_least=0, below=1)] | None = None
    """Of each adapter's input."""
    embeddings: bool = False
    """Also train the embeddings and the head, whole. New tokens turn it on."""

    def _check(self) -> None:
        if not self.targets:
            raise InputError(f"lora.targets is empty. Choose from: {', '.join(PROJECTIONS)}.")

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    def parameters(self, model: Transformer) -> int:
        """On a family of our own."""
        sides = (sum(model.projections.get(name, ())) for name in self.resolved().targets)
        tables = model.embedding_parameters if self.embeddings else 0
        return model.layers * self.rank * sum(sides) + tables

    def upon(self, tensors: dict[str, Parameter]) -> dict[str, Parameter]:
        """The tensors of a family of our own, with this adapter's among them."""
        found, ends = {}, tuple(f".{name}_proj.weight" for name in self.resolved().targets)
        for name, one in tensors.items():
            is_table = one.role in ("embedding", "head")
            found[name] = one._replace(is_trained=is_table and self.embeddings)
            if name.endswith(ends):
                sides = {"A": (self.rank, one.shape[1]), "B": (one.shape[0], self.rank)}
                for side, shape in sides.items():
                    found[name.replace(".weight", f".lora_{side}.weight")] = Parameter(
                        shape, "matrix"
                    )
        return found

    def resolved(self) -> "Lora":
        short = {name.removesuffix("_proj") for name in map(str.lower, self.targets)}
        known = [name for name in PROJECTIONS if name in short]
        others = {name for name in self.targets if name.lower().removesuffix("_proj") not in known}
        return self.replace(
            alpha=self.alpha or self.rank,
            targets=[*known, *sorted(others)],
            dropout=self.dropout or None,
        )

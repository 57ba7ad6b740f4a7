"""A LoRA adapter, which any objective can train in place of the model's weights."""

from typing import Annotated

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Positive, Range
from pinfold.spec.inventory import Parameter
from pinfold.spec.model import Dimension, Transformer

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")


class Lora(Spec):
    """An adapter that adds `alpha / rank * B @ A` to each target (Hu et al. 2021).

    B starts at zero.
    """

    section = "lora"

    rank: Dimension = 16
    alpha: Positive | None = None
    """The numerator of the adapter's scale. Default: the rank."""
    targets: tuple[str, ...] = PROJECTIONS
    """The layers to adapt. Default: every linear layer but the head.

    In a family that is not built in, give the names of the layers' modules.
    """
    dropout: Annotated[float, Range(at_least=0, below=1)] | None = None
    """The dropout rate on each adapter's input."""
    embeddings: bool = False
    """Whether to train the embeddings and the head too, in full. New tokens turn this on."""

    def _check(self) -> None:
        if not self.targets:
            raise InputError(f"lora.targets is empty. Choose from: {', '.join(PROJECTIONS)}.")

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    def parameters(self, model: Transformer) -> int:
        """Return the number of parameters that the adapter trains on a built-in family's model."""
        sides = (sum(model.projections.get(name, ())) for name in self.resolved().targets)
        tables = model.embedding_parameters if self.embeddings else 0
        return model.layers * self.rank * sum(sides) + tables

    def upon(self, tensors: dict[str, Parameter]) -> dict[str, Parameter]:
        """Return a built-in family's tensors with the adapter's added, and the base frozen."""
        adapted, suffixes = {}, tuple(f".{name}_proj.weight" for name in self.resolved().targets)
        for name, tensor in tensors.items():
            is_table = tensor.role in ("embedding", "head")
            adapted[name] = tensor._replace(is_trained=is_table and self.embeddings)
            if name.endswith(suffixes):
                sides = {"A": (self.rank, tensor.shape[1]), "B": (tensor.shape[0], self.rank)}
                for side, shape in sides.items():
                    adapted[name.replace(".weight", f".lora_{side}.weight")] = Parameter(
                        shape, "matrix"
                    )
        return adapted

    def resolved(self) -> "Lora":
        short = {name.removesuffix("_proj") for name in map(str.lower, self.targets)}
        known = [name for name in PROJECTIONS if name in short]
        others = {name for name in self.targets if name.lower().removesuffix("_proj") not in known}
        return self.replace(
            alpha=self.alpha or self.rank,
            targets=[*known, *sorted(others)],
            dropout=self.dropout or None,
        )

"""A model's parameters, under the names that transformers and PEFT give them."""

import math
import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Required, TypedDict

Role = Literal["matrix", "embedding", "head", "other"]
"""A parameter's role. Muon updates the matrices, and weight decay skips embeddings and vectors."""


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    role: Role
    is_trained: bool = True
    """Whether the parameter is trained. An adapter freezes the base, and groups may freeze more."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class InventoryJson(TypedDict, total=False):
    """An `Inventory`, as the process that built the model reports it."""

    parameters: Required[list[tuple[str, Sequence[Any]]]]
    """Each parameter's name, and the fields of its `Parameter`."""
    active_share: float
    positions: int | None
    depends_on_placement: bool
    splits_tensors: bool


@dataclass(frozen=True)
class Inventory:
    parameters: dict[str, Parameter]
    """The parameters by name, including an adapter's."""
    active_share: float = 1.0
    """The share of the model's experts that one token passes through."""
    positions: int | None = None
    """The most tokens that the model can read, if it has a table of position embeddings."""
    depends_on_placement: bool = False
    """Whether the model has dropout or other noise, or a loss taken over each microbatch."""
    splits_tensors: bool = True
    """Whether the family has a plan for tensor parallelism that the engine can follow."""

    @classmethod
    def from_dict(cls, values: InventoryJson) -> "Inventory":
        listed = {n: Parameter(tuple(shape), *rest) for n, (shape, *rest) in values["parameters"]}
        fields: dict[str, Any] = {**values, "parameters": listed}
        return cls(**fields)

    @property
    def total(self) -> int:
        return size_of(self._own.values())

    @property
    def non_embedding(self) -> int:
        """The count without embeddings but with the head, which is a tied model's first table."""
        tables = [tensor for tensor in self._own.values() if tensor.role == "embedding"]
        is_tied = tables and not any(tensor.role == "head" for tensor in self._own.values())
        return self.total - size_of(tables[1:] if is_tied else tables)

    @property
    def multiplied(self) -> int:
        """The number of parameters that one token is multiplied by."""
        experts = size_of(tensor for name, tensor in self._own.items() if ".experts." in name)
        return self.non_embedding - round(experts * (1 - self.active_share))

    @property
    def _own(self) -> dict[str, Parameter]:
        return {name: tensor for name, tensor in self.parameters.items() if ".lora_" not in name}


def size_of(parameters: Iterable[Parameter]) -> int:
    return sum(parameter.size for parameter in parameters)


def counted(question: str, subject: Any) -> Inventory:
    """Return the inventory of a model that only a framework can build.

    The function that counts is imported by name, because it needs the store's cache.
    """
    return Inventory.from_dict(pkgutil.resolve_name(f"pinfold.models.trials:{question}")(subject))

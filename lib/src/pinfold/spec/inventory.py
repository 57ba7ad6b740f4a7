"""A model's parameters, under the names that transformers and PEFT give them."""

import math
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Role = Literal["matrix", "embedding", "head", "other"]
"""Muon takes the matrices. Weight decay spares the embeddings, and vectors."""


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    role: Role
    is_trained: bool = True
    """False under an adapter. Groups may freeze more."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Inventory:
    parameters: dict[str, Parameter]
    """With those of an adapter."""
    active_share: float = 1.0
    """Of its experts, the share that one token meets."""
    positions: int | None = None
    """The most tokens that it can read, if it has a table of positions."""
    depends_on_placement: bool = False
    """It has dropout or other noise, or a loss that is taken over each microbatch."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Inventory":
        listed = {n: Parameter(tuple(shape), *rest) for n, (shape, *rest) in values["parameters"]}
        return cls(**{**values, "parameters": listed})

    @property
    def total(self) -> int:
        return size_of(self._own.values())

    @property
    def non_embedding(self) -> int:
        """With the output head, which in a tied model is the first table."""
        tables = [one for one in self._own.values() if one.role == "embedding"]
        is_tied = tables and not any(one.role == "head" for one in self._own.values())
        return self.total - size_of(tables[1:] if is_tied else tables)

    @property
    def multiplied(self) -> int:
        """Those that one token is multiplied by."""
        experts = size_of(one for name, one in self._own.items() if ".experts." in name)
        return self.non_embedding - round(experts * (1 - self.active_share))

    @property
    def _own(self) -> dict[str, Parameter]:
        return {name: one for name, one in self.parameters.items() if ".lora_" not in name}


def size_of(parameters: Iterable[Parameter]) -> int:
    return sum(one.size for one in parameters)


def counted(question: str, subject: Any) -> Inventory:
    """Of a model that only a framework can build. By name, since that takes a cache."""
    return Inventory.from_dict(pkgutil.resolve_name(f"pinfold.models.trials:{question}")(subject))

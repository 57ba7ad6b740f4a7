"""A rank's place in the mesh of a run's devices."""

import functools
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from pinfold.nodes.train.spec.run import Run


@dataclass(frozen=True)
class Layout:
    """The mesh's sizes. The tensor axis is innermost, so that its ranks share a node."""

    copies: int
    shards: int
    tensor: int
    rank: int
    device: Any

    @classmethod
    def of(cls, run: Run, rank: int, ranks: int, device: Any) -> "Layout":
        return cls(*run.execution.mesh.sizes(ranks, run.model.width), rank, device)

    @property
    def ranks(self) -> int:
        return self.row_groups * self.tensor

    @property
    def row_groups(self) -> int:
        """The number of parts that a batch falls into. Ranks that split tensors share a part."""
        return self.copies * self.shards

    @property
    def row_group(self) -> int:
        return self.rank // self.tensor

    @property
    def is_sharded(self) -> bool:
        return self.shards * self.tensor > 1

    @property
    def fsdp_mesh(self) -> Any:
        return self._mesh["data", "fsdp"] if self.copies > 1 else self._mesh["fsdp"]

    @property
    def tensor_mesh(self) -> Any:
        return self._mesh["tensor"]

    @functools.cached_property
    def _mesh(self) -> Any:
        every = {"data": self.copies, "fsdp": self.shards, "tensor": self.tensor}
        sizes = {name: size for name, size in every.items() if size > 1 or name == "fsdp"}
        return dist.init_device_mesh(
            self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
        )

"""Weights that are made one at a time, and written one at a time in safetensors' format."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

Weights = Mapping[str, Any]
Shapes = dict[str, tuple[int, ...]]


class LazyWeights(Weights):
    """Weights that are made on demand, and not kept. All ranks must ask for each one together."""

    def __init__(self, shapes: Shapes, make: Callable[[str], Any]) -> None:
        self.shapes, self._make = shapes, make

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def shapes_of(weights: Weights) -> Shapes:
    if isinstance(weights, LazyWeights):
        return weights.shapes
    return {name: np.shape(array) for name, array in weights.items()}


def picked(weights: Weights, names: Iterable[str]) -> LazyWeights:
    shapes = shapes_of(weights)
    return LazyWeights({name: shapes[name] for name in names}, weights.__getitem__)


def float32_bytes(shape: tuple[int, ...]) -> int:
    return 4 * math.prod(shape)


def write_tensors(weights: Weights, file: Path) -> None:
    """Write the same bytes as safetensors' `save_file`, which holds all weights in memory twice."""
    shapes, offset = dict(sorted(shapes_of(weights).items())), 0
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for name, shape in shapes.items():
        span = [offset, offset := offset + float32_bytes(shape)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            stream.write(np.ascontiguousarray(weights[name], "<f4").reshape(shape).data)

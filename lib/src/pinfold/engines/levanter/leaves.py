"""The arrays of a model, under the names that transformers gives them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import haliax as hax
import jax
from haliax.axis import axis_spec_to_shape_dict

from pinfold.spec.inventory import Role

_RENAMED = (
    (r"^arrays\.|(?<=\.)(wrapped|lora|blocks)\.|(?<=\.)_(?=layers)", ""),
    (r"^transformer\.", "model."),
    (r"^embeddings\.token_embeddings", "model.embed_tokens"),
)


@dataclass(frozen=True)
class Leaf:
    names: list[str]
    """The array's names: one for each layer if the layers are stacked along its first axis."""
    is_stacked: bool
    shape: tuple[int, ...]
    role: Role
    inputs: tuple[int, ...] = ()
    """The input axes, if the array is a matrix."""
    outputs: tuple[int, ...] = ()

    @property
    def decays(self) -> bool:
        is_vector = len(self.shape) - self.is_stacked < 2 or self.names[0].endswith(
            ("bias", "norm.weight")
        )
        return self.role != "embedding" and not is_vector


def units(tree: Any) -> list[Any]:
    """Return a tree's arrays, keeping each named array whole with its axes' names."""
    return list(jax.tree.leaves(tree, hax.is_named_array))


def describe_leaves(model: Any) -> dict[int, Leaf]:
    """Return a `Leaf` for each of a model's `units`, keyed by the unit's `id`."""
    return {id(unit): _leaf(path, unit, linear) for path, unit, linear in _walk(model)}


def _walk(model: Any) -> Iterator[tuple[str, Any, Any]]:
    def stops(node: object) -> bool:
        return isinstance(node, hax.nn.Linear | hax.NamedArray)

    for keys, node in jax.tree.leaves_with_path(model, stops):
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        if not isinstance(node, hax.nn.Linear):
            yield path, node, None
            continue
        yield f"{path}.weight", node.weight, node
        yield f"{path}.bias", node.bias, None


def _leaf(path: str, unit: Any, linear: Any) -> Leaf:
    for pattern, replacement in _RENAMED:
        path = re.sub(pattern, replacement, path)
    shape = tuple(getattr(getattr(unit, "array", unit), "shape", ()))
    is_stacked = ".stacked." in path and bool(shape)
    names = [path]
    if is_stacked:
        names = [path.replace(".stacked.", f".{number}.") for number in range(shape[0])]
    sides: tuple[tuple[int, ...], ...] = ()
    if linear is not None:
        axes = [axis.name for axis in unit.axes]
        specs = (axis_spec_to_shape_dict(side) for side in (linear.In, linear.Out))
        sides = tuple(tuple(map(axes.index, spec)) for spec in specs)
    elif len(shape) == 2 and not hax.is_named_array(unit):
        sides = ((1,), (0,))  # As Equinox has them.
    role: Role = "matrix" if sides else "other"
    if "embed" in path and len(shape) == 2:
        role = "embedding"
    elif re.match(r"(lm_)?head(\.weight)?$", path):
        role = "head"
    return Leaf(names, is_stacked, shape, role, *sides)

"""Moving weights between a host's memory and the devices of all hosts."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from haliax.state_dict import from_torch_compatible_state_dict
from jax.experimental import multihost_utils
from safetensors import safe_open

from pinfold.data.sources.files import reading
from pinfold.engines.levanter.leaves import describe_leaves, units
from pinfold.models.export.tensors import LazyWeights
from pinfold.models.pretrained import Pretrained
from pinfold.spec.model import EMBEDDINGS, HEAD


def whole(array: jax.Array) -> Any:
    """Gather an array into this host's memory, whichever hosts hold its shards."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def compiled(function: Any, axis_mapping: Any) -> Any:
    """Compile a function under an axis mapping.

    haliax's `named_jit` would trace the function twice, and spend milliseconds on every call.
    """

    @functools.wraps(function)
    def mapped(*arguments: Any) -> Any:
        with hax.axis_mapping(axis_mapping):
            return function(*arguments)

    return eqx.filter_jit(mapped)


def layer_of(array: jax.Array, number: int) -> Any:
    """Fetch one layer of a stacked array.

    It is sliced on the devices, because JAX would otherwise keep a host copy of the whole stack.
    """
    if len(array.devices()) == 1 and jax.default_backend() == "cpu":
        return np.asarray(array)[number]
    return whole(_layer(array, number))


def in_pieces(array: jax.Array) -> Iterator[Any]:
    """Yield a whole array in order, one layer at a time if it has three or more axes."""
    if array.ndim < 3:
        yield whole(array)
    else:
        yield from (layer_of(array, number) for number in range(len(array)))


@jax.jit
def _layer(array: jax.Array, number: int) -> Any:
    return jax.lax.dynamic_index_in_dim(array, number, keepdims=False)


def to_hugging_face(model: Any) -> LazyWeights:
    described, places, shapes = describe_leaves(model), {}, {}
    for unit in units(model):
        if not (leaf := described[id(unit)]).shape:  # A switch, such as dropout's.
            continue
        sides = [math.prod(leaf.shape[n] for n in side) for side in (leaf.outputs, leaf.inputs)]
        dims = leaf.shape[leaf.is_stacked :]
        shape = (
            tuple(sides) if leaf.inputs else dims if leaf.role != "other" else (math.prod(dims),)
        )
        for number, name in enumerate(leaf.names):
            places[name], shapes[name] = (leaf, getattr(unit, "array", unit), number), shape

    def make(name: str) -> Any:
        leaf, array, number = places[name]
        tensor = layer_of(array, number) if leaf.is_stacked else whole(array)
        order = [axis - leaf.is_stacked for axis in (*leaf.outputs, *leaf.inputs)]
        return tensor.transpose(order or range(tensor.ndim)).reshape(shapes[name])

    return LazyWeights(shapes, make)


def from_hugging_face(shape: Any, path: str, dtype: Any, axis_mapping: Any) -> Any:
    """Load a model's weights: each host reads them all, and gives its devices only their shards.

    Weights that the files hold as `dtype` stay so, and all others become float32: none is rounded.
    """
    pretrained = Pretrained(path)
    pretrained.check_tensors()
    with pretrained.weight_files() as files, reading(f"the weights of {path}"):
        tensors: dict[str, Any] = {}
        with _on_this_host():
            for name in files:
                # Not as NumPy arrays: haliax cannot place those if there are several devices.
                with safe_open(name, "numpy") as file:
                    tensors |= {key: jnp.asarray(file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
            for table in tensors.keys() & {EMBEDDINGS, HEAD}:
                tensors[table] = _grown(tensors[table], shape.Vocab.size)
            model = from_torch_compatible_state_dict(shape, tensors)

    def place(array: Any, sharding: Any) -> jax.Array:
        kept = dtype if array.dtype == dtype else np.float32
        return jax.make_array_from_callback(
            array.shape, sharding, lambda part: np.asarray(array)[part].astype(kept)
        )

    return with_shardings(place, model, axis_mapping)


def _grown(table: jax.Array, rows: int) -> jax.Array:
    """Add rows for new tokens. Each is the old rows' mean, which hardly moves any probability."""
    if rows == len(table):
        return table
    wide = table.astype(jnp.float32)
    return jnp.concatenate([wide, jnp.tile(wide.mean(0), (rows - len(table), 1))])


def placed_shapes(shapes: Any, axis_mapping: Any) -> Any:
    """Attach shardings to shapes, so that a step can be compiled without allocating anything."""
    return with_shardings(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        shapes,
        axis_mapping,
    )


def with_shardings(function: Any, tree: Any, axis_mapping: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    shapes = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
    shardings = jax.tree.leaves(hax.partitioning.infer_resource_partitions(shapes, axis_mapping))
    return jax.tree.unflatten(
        structure, [function(*p) for p in zip(leaves, shardings, strict=True)]
    )


@contextlib.contextmanager
def _on_this_host() -> Iterator[None]:
    """Compute on this host's CPU alone, since renaming and reshaping need no other host."""
    host = jax.sharding.Mesh(np.array(jax.local_devices(backend="cpu")[:1]), ("host",))
    with hax.axis_mapping({}), jax.set_mesh(host):
        yield

"""Levanter's layers on a paged key-value cache, one compiled layer at a time.

Its own attention over pages is a reference for tests: it takes one token at a time, and knows no
window. Ours takes a step of fixed shape, so that a token's bits do not depend on its neighbours.
"""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from levanter.adaptor.lora import LoraLinear

from pinfold.engines.levanter.choosing import JAX, judged
from pinfold.engines.levanter.devices import computing_on
from pinfold.inference.choosing import Arrays
from pinfold.inference.paging import Places, Step
from pinfold.inference.sizing import PAGE, Sizing, device_of_layer

_KEY_AXES = ("position", "kv_head", "head_size")
_MASKED_SCORE = -1e30
"""The attention score of a hidden key. It is finite, since subtracting infinities gives NaN."""


class PagedLevanter:
    """A model whose layers are spread over devices. The first device also has its tables."""

    arrays: Arrays = JAX

    def __init__(self, sizing: Sizing) -> None:
        """Set up a model that has no weights until `load` is called."""
        self.sizing, self.devices = sizing, jax.local_devices()[: sizing.devices]
        self._programs = functools.cache(_compiled_layer)
        self._free: int | None = None
        self.release()

    def release(self) -> None:
        """Free the weights and the cache. The compiled programs stay."""
        self._stages: dict[Any, list[int]] = {}
        """The numbers of the layers on each device."""
        self._layers: list[Any] = []
        self._cache: dict[int, Any] = {}
        """Each layer's keys and values, as pages by heads by `PAGE` by head size."""
        self._embeddings = self._head = self._norm = None

    def load(self, model: Any) -> None:
        """Take the weights of a model that is in the host's memory."""
        self.release()
        sizing, layers = self.sizing, model.transformer.layers
        layers = layers.unstacked() if hasattr(layers, "unstacked") else layers
        for number, layer in enumerate(layers):
            device = self.devices[device_of_layer(number, len(layers), sizing.devices)]
            self._stages.setdefault(device, []).append(number)
            layer = _for_few_rows(layer, pieces=2 if sizing.platform == "cpu" else 1)
            # Flat, since a call would otherwise spend longer on the tree than on a small layer.
            self._layers.append(jax.tree.flatten(self._placed(layer, device)))
        self._embeddings = self._head = self._placed(model.embeddings.token_embeddings.weight.array)
        if not sizing.shape.tie_embeddings:
            self._head = self._placed(model.get_lm_head().rearrange(("vocab", "embed")).array)
        self._norm = self._placed(model.transformer.norm)
        limits = list(filter(None, (device.memory_stats() for device in self.devices)))
        self._free = min((s["bytes_limit"] - s["bytes_in_use"] for s in limits), default=None)

    def free_bytes(self) -> int | None:
        return self._free

    def start(self, places: Places) -> None:
        # Copied, because a CPU device would share the arrays, which their owner goes on changing.
        places = Places(*map(np.copy, places))
        self._places = {device: _moved(places, device) for device in self._stages}
        pages = len(places.ends)
        if not self._cache or len(self._cache[0][0]) != pages:
            self._cache.clear()
            shape = self.sizing.shape
            size = (pages, shape.effective_kv_heads, PAGE, shape.effective_head_size)
            for device, numbers in self._stages.items():
                with computing_on(device):
                    for number in numbers:
                        self._cache[number] = [jnp.zeros(size, self.sizing.dtype) for _ in range(2)]

    def read(self, step: Step) -> None:
        self.hidden(step)

    def predict(self, step: Step) -> Any:
        return _logits(self._norm, self._head, self.hidden(step))

    def hidden(self, step: Step, every_layer: list[Any] | None = None) -> Any:
        """Return each token's state before the last norm, and cache its key and value.

        `every_layer` gets the states that go into each layer. The first device must be current.
        """
        states = _look_up(self._embeddings, step.tokens)
        for device, numbers in self._stages.items():
            with computing_on(device):
                states, placed = _moved((states, step), device)
                for number in numbers:
                    if every_layer is not None:
                        every_layer.append(states)
                    weights, structure = self._layers[number]
                    states, self._cache[number] = self._programs(structure)(
                        weights, self._cache[number], states, placed, self._places[device]
                    )
        return _moved(states, self.devices[0])

    def normed(self, hidden: Any) -> Any:
        return _normed(self._norm, hidden)

    def judge(self, hidden: Any, targets: Any) -> tuple[Any, Any]:
        """Return each target's log-probability, and whether it is the likeliest token."""
        return _judge(self._norm, self._head, hidden, targets)

    def likeliest(self, hidden: Any, count: int, vocab_size: int) -> tuple[Any, Any]:
        """Return the highest log-probabilities among the first `vocab_size` ids, and those ids."""
        return _likeliest(self._norm, self._head, hidden, count, vocab_size)

    def _placed(self, weights: Any, device: Any = None) -> Any:
        cast = jax.tree.map(lambda array: np.asarray(array, self.sizing.dtype), weights)
        return _moved(cast, device or self.devices[0])


def _moved(tree: Any, device: Any) -> Any:
    mesh = jax.sharding.Mesh(np.array([device]), ("data",))
    return jax.device_put(tree, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()))


class _InCache:
    """Takes the place of a layer's attention, so that every family's own layer can decode."""

    def __init__(self, inner: Any, cache: Any, step: Step, places: Places) -> None:
        self.cache = cache
        self._inner, self._step, self._places = inner, step, places

    def __call__(self, x: Any, pos_ids: Any, **_: Any) -> Any:
        step, window = self._step, self._inner.config.sliding_window
        # These are the steps of Levanter's `paged_decode`, which has no way to choose the kernel.
        inner, config = self._inner, self._inner.config
        query, keys, values = inner._compute_qkv(x, key=None, pos_ids=pos_ids)
        pages, offsets = jnp.divmod(step.places.ravel(), PAGE)
        self.cache = [
            cached.at[pages, :, offsets].set(new.rearrange(_KEY_AXES).array.astype(cached.dtype))
            for cached, new in zip(self.cache, (keys, values), strict=True)
        ]
        query = query.rearrange(("position", "kv_head", "q_heads_per_group", "head_size"))
        scale = config.scaling_factor or 1.0 / math.sqrt(config.HeadSize.size)
        mixed = _attend(query.array * scale, self.cache, step, self._places, window)
        heads = hax.named(mixed, query.axes).flatten_axes(("kv_head", "q_heads_per_group"), "heads")
        return inner.o_proj(heads.astype(x.dtype))


class _Projection(eqx.Module):
    """A linear layer for few rows, with its weight on the left and in pieces of its outputs.

    On a CPU, XLA packs a product's right side anew at every step. It also runs several products
    side by side better than it splits a small one.
    """

    pieces: list[Any]
    bias: Any
    inputs: tuple[Any, ...] = eqx.field(static=True)
    outputs: tuple[Any, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, linear: Any, pieces: int) -> "_Projection":
        inputs, outputs = map(hax.axis.axis_spec_to_tuple, (linear.In, linear.Out))
        weight = np.asarray(linear.weight.rearrange((*outputs, *inputs)).array)
        matrix = weight.reshape(math.prod(axis.size for axis in outputs), -1)
        return cls(np.array_split(matrix, pieces), linear.bias, inputs, outputs)

    def __call__(self, x: Any, key: Any = None) -> Any:
        rows = x.rearrange(("position", *self.inputs)).array.reshape(x.axis_size("position"), -1)
        # Without the barrier, XLA would swap the sides back.
        products = [jax.lax.optimization_barrier(piece @ rows.T) for piece in self.pieces]
        joined = jnp.concatenate(products).T.reshape(-1, *(axis.size for axis in self.outputs))
        result = hax.named(joined, ("position", *self.outputs))
        return result if self.bias is None else result + self.bias


class _Adapted(eqx.Module):
    """A projection with a LoRA adapter. Merged, a small change would be lost to bfloat16."""

    base: _Projection
    down: _Projection
    up: _Projection
    scale: float = eqx.field(static=True)

    def __call__(self, x: Any, key: Any = None) -> Any:
        return self.base(x) + self.up(self.down(x)) * self.scale


def _for_few_rows(layer: Any, pieces: int) -> Any:
    def convert(part: Any) -> Any:
        if isinstance(part, LoraLinear):
            sides = (_Projection.of(side, 1) for side in (part.lora.lora_A, part.lora.lora_B))
            return _Adapted(convert(part.wrapped), next(sides), next(sides), part.lora.scale)
        return _Projection.of(part, pieces) if isinstance(part, hax.nn.Linear) else part

    return jax.tree.map(
        convert, layer, is_leaf=lambda part: isinstance(part, hax.nn.Linear | LoraLinear)
    )


def _compiled_layer(structure: Any) -> Any:
    def apply(weights: Any, cache: Any, states: Any, step: Step, places: Places) -> Any:
        layer = jax.tree.unflatten(structure, weights)
        cached = _InCache(layer.self_attn, cache, step, places)
        states = dataclasses.replace(layer, self_attn=cached)(
            hax.named(states, ("position", "embed")),
            None,
            pos_ids=hax.named(step.positions.ravel(), "position"),
        )
        return states.rearrange(("position", "embed")).array, cached.cache

    return jax.jit(apply, donate_argnums=1)


def _attend(flat: Any, cache: Any, step: Step, places: Places, window: int | None) -> Any:
    """Attend by an online softmax over each row's pages. An unseen page changes no bit."""
    (rows, width), (_, heads, group, size) = step.tokens.shape, flat.shape
    query = flat.reshape(rows, width, heads, group, size).transpose(0, 2, 1, 3, 4)

    def add_page(number: Any, carried: Any) -> Any:
        mixed, total, largest = carried
        page = step.pages[:, number]
        keys, values = (cached[page] for cached in cache)
        own = step.orders[..., None]
        is_seen = (places.orders[page][:, None] <= own) & (own < places.ends[page][:, None])
        if window:
            is_seen &= step.positions[..., None] - places.positions[page][:, None] < window
        is_seen = is_seen[:, None, :, None]
        scores = _product("rhwgd,rhpd->rhwgp", query, keys)
        scores = jnp.where(is_seen, scores, _MASKED_SCORE)
        new = jnp.maximum(largest, scores.max(-1, keepdims=True))
        weights, kept = jnp.where(is_seen, jnp.exp(scores - new), 0), jnp.exp(largest - new)
        mixed = mixed * kept + _product("rhwgp,rhpd->rhwgd", weights, values)
        return mixed, total * kept + weights.sum(-1, keepdims=True), new

    blank = jnp.zeros((*query.shape[:-1], 1))
    mixed, total, _ = jax.lax.fori_loop(
        0,
        (step.pages > 0).sum(1).max(),
        add_page,
        (jnp.zeros(query.shape), blank, blank + _MASKED_SCORE),
    )
    return (mixed / jnp.where(total > 0, total, 1)).transpose(0, 2, 1, 3, 4).reshape(flat.shape)


@jax.jit
def _look_up(embeddings: Any, tokens: Any) -> Any:
    return embeddings[tokens.ravel()]


def _product(axes: str, left: Any, right: Any) -> Any:
    return jnp.einsum(axes, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


@eqx.filter_jit
def _normed(norm: Any, hidden: Any) -> Any:
    return norm(hax.named(hidden, ("position", "embed"))).array


@eqx.filter_jit
def _logits(norm: Any, head: Any, hidden: Any) -> Any:
    return _product("te,ve->tv", _normed(norm, hidden), head)


@eqx.filter_jit
def _judge(norm: Any, head: Any, hidden: Any, targets: Any) -> tuple[Any, Any]:
    return judged(_logits(norm, head, hidden), targets)


@eqx.filter_jit
def _likeliest(norm: Any, head: Any, hidden: Any, count: int, vocab_size: int) -> tuple[Any, Any]:
    logits = _logits(norm, head, hidden)
    values, ids = jax.lax.top_k(logits[:, :vocab_size], count)
    return values - jax.nn.logsumexp(logits, -1, keepdims=True), ids

"""Levanter's layers on its paged KV cache, one compiled layer at a time.

Its own attention over pages is a reference for tests: it takes one token at a time, and knows no
window. Ours takes a step of fixed shape, so that a token's bits do not depend on its neighbours.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from levanter.inference.page_table import PageBatchInfo, PageTableSpec

PAGE = 64
"""The number of places in a page of the cache.

The first page takes the padding's keys, and no other token sees it.
"""
_MASKED_SCORE = -1e30
"""The attention score of a hidden key. It is finite, since subtracting infinities gives NaN."""


class Places(NamedTuple):
    """What each place in the cache holds, as pages by `PAGE`. It is a forest of prefix trees."""

    positions: Any
    ends: Any
    """The place after the token's last descendant."""


class Step(NamedTuple):
    """Rows of tokens. A token sees the places up to its own whose subtrees have not yet ended."""

    tokens: Any
    positions: Any
    places: Any
    pages: Any
    """The pages that any token of each row sees, followed by zeros."""


class PagedModel:
    def __init__(self, model: Any) -> None:
        layers = model.transformer.layers
        layers = layers.unstacked() if hasattr(layers, "unstacked") else layers
        self._attention = layers[0].self_attn
        # Flat, since a call would otherwise spend longer on the tree than on a small layer.
        self._layers = [jax.tree.flatten(_with_inputs_first(layer)) for layer in layers]
        self._programs = functools.cache(_compiled_layer)
        self._embeddings = model.embeddings.token_embeddings.weight.array
        self._norm = model.transformer.norm
        self._head = model.get_lm_head().rearrange(("vocab", "embed")).array
        self._cache: list[Any] = []

    @property
    def bytes_a_token(self) -> int:
        config = self._attention.config
        return int(8 * len(self._layers) * config.KVHeads.size * config.HeadSize.size)

    def start(self, places: Places) -> None:
        """Start on new places. The cache is not cleared, since no token sees what it held."""
        self._places = jax.device_put(places)
        pages = len(places.ends)
        if not self._cache or self._cache[0].kv_pages.axis_size("page") != pages:
            self._cache.clear()
            empty = functools.partial(self._attention.empty_page_cache, PageTableSpec(pages, PAGE))
            self._cache += [empty(dtype=jnp.float32) for _ in self._layers]

    def hidden(self, step: Step) -> Any:
        """Return each token's hidden state before the last norm, and cache its key and value."""
        step = jax.device_put(step)
        states = _look_up(self._embeddings, step.tokens)
        for number, (weights, structure) in enumerate(self._layers):
            states, self._cache[number] = self._programs(structure)(
                weights, self._cache[number], states, step, self._places
            )
        return states

    def logits(self, hidden: Any) -> Any:
        return np.asarray(_logits(self._norm, self._head, hidden))

    def judge(self, hidden: Any, targets: Any) -> tuple[Any, Any]:
        """Return each target's log-probability, and whether it is the likeliest token."""
        return _judge(self._norm, self._head, hidden, targets)


class _InCache:
    """Takes the place of a layer's attention, so that every family's own layer can decode."""

    def __init__(self, inner: Any, cache: Any, step: Step, places: Places) -> None:
        self.cache = cache
        self._inner, self._step, self._places = inner, step, places

    def __call__(self, x: Any, pos_ids: Any, **_: Any) -> Any:
        step, window = self._step, self._inner.config.sliding_window
        # Our kernel reads the pages from the step, so only the cache's update reads this.
        unused = hax.zeros({"seq": 1}, jnp.int32)
        batch = PageBatchInfo(
            slot_ids=unused,
            page_indices=unused,
            seq_lens=unused,
            cu_q_lens=hax.named(jnp.array([0, step.places.size]), "seq"),
            num_seqs=jnp.array(1),
            new_token_dests=hax.named(step.places.ravel(), "position"),
            page_size=PAGE,
        )

        # Levanter's `paged_decode` takes these steps too, but has no way to choose the kernel.
        inner, config = self._inner, self._inner.config
        query, keys, values = inner._compute_qkv(x, key=None, pos_ids=pos_ids)
        self.cache = self.cache.update(batch, keys, values)
        query = query.rearrange(("position", "kv_head", "q_heads_per_group", "head_size"))
        scale = config.scaling_factor or 1.0 / math.sqrt(config.HeadSize.size)
        mixed = _attend(query.array * scale, self.cache.kv_pages.array, step, self._places, window)
        heads = hax.named(mixed, query.axes).flatten_axes(("kv_head", "q_heads_per_group"), "heads")
        return inner.o_proj(heads.astype(x.dtype))


def _with_inputs_first(layer: Any) -> Any:
    """Transpose a layer's attention projections once, or XLA would do so at every step."""

    def turned(linear: Any) -> Any:
        weight = linear.weight.rearrange(hax.concat_axis_specs(linear.In, linear.Out))
        return dataclasses.replace(linear, weight=weight)

    names = ("q_proj", "k_proj", "v_proj", "o_proj")
    projections = {name: turned(getattr(layer.self_attn, name)) for name in names}
    return dataclasses.replace(layer, self_attn=dataclasses.replace(layer.self_attn, **projections))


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
        both = cache[page].reshape(rows, PAGE, heads, 2, size)
        theirs, own = (page[:, None] * PAGE + jnp.arange(PAGE))[:, None], step.places[..., None]
        is_seen = (theirs <= own) & (own < places.ends[page][:, None])
        if window:
            is_seen &= step.positions[..., None] - places.positions[page][:, None] < window
        is_seen = is_seen[:, None, :, None]
        scores = jnp.einsum("rhwgd,rphd->rhwgp", query, both[:, :, :, 0])
        scores = jnp.where(is_seen, scores, _MASKED_SCORE)
        new = jnp.maximum(largest, scores.max(-1, keepdims=True))
        weights, kept = jnp.where(is_seen, jnp.exp(scores - new), 0), jnp.exp(largest - new)
        mixed = mixed * kept + jnp.einsum("rhwgp,rphd->rhwgd", weights, both[:, :, :, 1])
        return mixed, total * kept + weights.sum(-1, keepdims=True), new

    blank = jnp.zeros((*query.shape[:-1], 1))
    mixed, total, _ = jax.lax.fori_loop(
        0,
        (step.pages > 0).sum(1).max(),
        add_page,
        (jnp.zeros_like(query), blank, blank + _MASKED_SCORE),
    )
    return (mixed / jnp.where(total > 0, total, 1)).transpose(0, 2, 1, 3, 4).reshape(flat.shape)


@jax.jit
def _look_up(embeddings: Any, tokens: Any) -> Any:
    return embeddings[tokens.ravel()]


@eqx.filter_jit
def _logits(norm: Any, head: Any, hidden: Any) -> Any:
    return jnp.einsum("te,ve->tv", norm(hax.named(hidden, ("position", "embed"))).array, head)


@eqx.filter_jit
def _judge(norm: Any, head: Any, hidden: Any, targets: Any) -> tuple[Any, Any]:
    logits = _logits(norm, head, hidden)
    chosen = jnp.take_along_axis(logits, targets[:, None], -1)[:, 0]
    return chosen - jax.nn.logsumexp(logits, -1), chosen == logits.max(-1)

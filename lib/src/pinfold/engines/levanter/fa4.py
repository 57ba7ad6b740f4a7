"""FlashAttention 4 for Levanter's models. Levanter has the kernel, but no setting to select it."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from levanter.layers import flash_attention as plain_jax
from levanter.layers.attention import AttentionMask

from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.kernels import FA4_BLOCK
from pinfold.spec.errors import PinfoldError, describe_error

_TOLERANCE = 0.05
"""The allowed error, relative to a result's norm.

bfloat16 is off by about 0.5%, and a wrong mask by tens of percent.
"""

_log = logging.getLogger(__name__)
_jax_flash = plain_jax.flash_attention


def is_sound(run: Run) -> bool:
    """Return whether the kernel works on this GPU, or raise if it fails and the run requires it."""
    try:
        _check(run)
    except Exception as error:  # A kernel that is compiled on the spot can fail in any way.
        why = f"The attention kernel fa4 does not work here ({describe_error(error)})."
        if run.execution.attention == "fa4":
            raise PinfoldError(f"{why} Pass --attention jax_flash.") from error
        _log.warning("%s Going on with jax_flash.", why)
        return False
    return True


@contextlib.contextmanager
def in_place_of_jax_flash() -> Iterator[None]:
    plain_jax.flash_attention = _attend
    try:
        yield
    finally:
        plain_jax.flash_attention = _jax_flash


def _attend(*positional: Any, mask: Any, **options: Any) -> Any:
    """Attend with fa4, or with jax_flash for an export's float32 check and for prefix trees."""
    query, key, value = positional[3:]
    is_plain = isinstance(mask, AttentionMask) and mask.explicit_mask is None and mask.segment_ids
    if not is_plain or query.dtype != jnp.bfloat16 or query.axis_size("position") % FA4_BLOCK:
        return _jax_flash(*positional, mask=mask, **options)
    order = ("batch", "position", "kv_head", "q_heads_per_group", "head_size")
    query = query.rearrange(order)
    key, value = (x.rearrange(("batch", "key_position", *order[2::2])) for x in (key, value))
    rows, heads = map(hax.partitioning.physical_axis_name, ("batch", "kv_head"))
    spread = PartitionSpec(rows, None, heads)
    attended = jax.shard_map(
        functools.partial(_kernel, window=mask.sliding_window),
        in_specs=(spread, spread, spread, PartitionSpec(rows)),
        out_specs=spread,
        check_vma=False,
    )(query.array, key.array, value.array, mask.segment_ids[0].rearrange(order[:2]).array)
    return hax.named(attended, query.axes)


def _kernel(query: Any, key: Any, value: Any, segments: Any, window: int | None) -> Any:
    from levanter.grug import attention

    # fa4 skips negative segments, but our padding must attend as it does with every other kernel.
    mask = attention.AttentionMask.causal(sliding_window=window).with_segment_ids(segments + 1)
    flat = query.reshape(*query.shape[:2], -1, query.shape[-1])
    return attention.gpu_fa4_cute_attention(flat, key, value, mask).reshape(query.shape)


def _reference(query: Any, key: Any, value: Any, segments: Any, window: int | None) -> Any:
    flat = query.reshape(*query.shape[:2], -1, query.shape[-1])
    flat, key, value = (x.astype(jnp.float32) for x in (flat, key, value))
    return jax.nn.dot_product_attention(
        flat,
        key,
        value,
        mask=(segments[:, None, :, None] == segments[:, None, None, :]),
        is_causal=True,
        local_window_size=(window - 1, 0) if window else None,
    ).reshape(query.shape)


def _check(run: Run) -> None:
    """Compare the kernel's output and gradients with plain attention's, on two packed rows."""
    model, length = run.model, 4 * FA4_BLOCK
    group, size = model.heads // model.effective_kv_heads, model.effective_head_size
    draw = np.random.default_rng(0).standard_normal
    shapes = [(2, length, 1, group, size)] * 2 + [(2, length, 1, size)] * 2
    slope, *inputs = (jnp.asarray(draw(shape), jnp.bfloat16) for shape in shapes)
    segments = np.stack([np.arange(length) // 150, -1 * (np.arange(length) > 400)]).astype(np.int32)

    def results(attention: Any, window: int | None, *inputs: Any) -> Any:
        output, backward = jax.vjp(lambda *x: attention(*x, segments, window), *inputs)
        return output, *backward(slope.astype(output.dtype))

    compiled = jax.jit(results, static_argnums=(0, 1))
    for window in {None, model.sliding_window and min(model.sliding_window, 100)}:
        kernel_results, plain_results = (
            compiled(attend, window, *inputs) for attend in (_kernel, _reference)
        )
        for actual, expected in zip(kernel_results, plain_results, strict=True):
            actual, expected = (np.asarray(x, np.float32) for x in (actual, expected))
            error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            if not error < _TOLERANCE:
                raise ValueError(f"it is {error:.0%} off plain attention")

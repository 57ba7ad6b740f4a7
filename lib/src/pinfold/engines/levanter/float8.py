"""A matrix product in 8 bits, scaled by each tensor's largest value, so that it has no state."""

from typing import Any

import jax
import jax.numpy as jnp

_Scaled = tuple[jax.Array, jax.Array]


@jax.custom_vjp
def float8_product(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """Return `rows @ weight.T`, with the operands in E4M3 and the incoming gradient in E5M2."""
    return _forward(rows, weight)[0]


def _forward(rows: jax.Array, weight: jax.Array) -> tuple[jax.Array, tuple[_Scaled, _Scaled]]:
    narrow = _scaled(rows, jnp.float8_e4m3fn), _scaled(weight, jnp.float8_e4m3fn)
    return _product("mk,nk->mn", *narrow, rows.dtype), narrow


def _backward(narrow: tuple[_Scaled, _Scaled], slope: jax.Array) -> tuple[jax.Array, jax.Array]:
    (rows, weight), scaled = narrow, _scaled(slope, jnp.float8_e5m2)
    return (
        _product("mn,nk->mk", scaled, weight, slope.dtype),
        _product("mn,mk->nk", scaled, rows, slope.dtype),
    )


def _scaled(array: jax.Array, dtype: Any) -> _Scaled:
    wide, most = array.astype(jnp.float32), float(jnp.finfo(dtype).max)
    scale = jnp.maximum(jnp.abs(wide).max(), 1e-12) / most
    return jnp.clip(wide / scale, -most, most).astype(dtype), scale


def _product(axes: str, left: _Scaled, right: _Scaled, dtype: Any) -> jax.Array:
    """Multiply two scaled matrices by an einsum formula. `einsum` refuses two kinds of float8."""
    operands, result = axes.split("->")
    first, second = operands.split(",")
    (summed,) = set(first) - set(result)
    dimensions = (((first.index(summed),), (second.index(summed),)), ((), ()))
    product = jax.lax.dot_general(left[0], right[0], dimensions, preferred_element_type=jnp.float32)
    return (product * (left[1] * right[1])).astype(dtype)


float8_product.defvjp(_forward, _backward)

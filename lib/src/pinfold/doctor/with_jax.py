"""The checks that need only JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinfold.doctor import check
from pinfold.doctor.check import Figures, Setting, compared, median_seconds, require
from pinfold.engines.levanter.float8 import float8_product

PLATFORM = str(jax.default_backend())
PRECISION = "float32" if PLATFORM == "cpu" else "bfloat16"


def devices(setting: Setting) -> Figures:
    check.require_platform(setting, PLATFORM)
    rates = list(map(_teraflops, local_devices := jax.local_devices()))
    kind = local_devices[0].device_kind
    return {
        "kind": kind,
        "devices": len(local_devices),
        "slowest_teraflops": min(rates),
        "teraflops": rates,
    }


def _teraflops(device: Any) -> float:
    side = 1024 if PLATFORM == "cpu" else 8192
    matrix = np.random.default_rng(0).standard_normal((side, side), np.float32)
    placed = jax.device_put(matrix, device).astype(PRECISION)
    product = np.asarray((placed @ placed)[:8], np.float32)
    check.require_product(device, product, matrix[:8] @ matrix)
    return 2 * side**3 / median_seconds(lambda: (placed @ placed).block_until_ready()) / 1e12


def collectives(setting: Setting) -> Figures:
    if (count := jax.local_device_count()) == 1:
        return {"why": "It needs a second device."}
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("devices",))
    spread, whole = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (["devices"], []))
    size = 2**20 if PLATFORM == "cpu" else 2**26
    numbers = np.broadcast_to(np.arange(1, count + 1, dtype=np.float32)[:, None], (count, size))
    values, total = (
        jax.device_put(numbers, spread),
        jax.jit(lambda x: x.sum(0), out_shardings=whole),
    )
    for shard in total(values).addressable_shards:
        require(
            (np.asarray(shard.data) == numbers[:, 0].sum()).all(),
            f"{shard.device} got a wrong sum.",
        )
    seconds = median_seconds(lambda: total(values).block_until_ready())
    rate = check.bus_gb_per_second(4 * size, count, seconds)
    return {"devices": count, "allreduce_gb_per_second": rate}


def float8(setting: Setting) -> Figures:
    shapes = [(256, 256), (512, 256)]
    return held("float8", float8_product, lambda rows, weight: rows @ weight.T, shapes, "float8")


def held(
    name: str, ours: Callable[..., Any], plain: Callable[..., Any], shapes: Any, precision: str
) -> Figures:
    def results(function: Callable[..., Any], dtype: Any) -> list[Any]:
        draw = np.random.default_rng(0).standard_normal

        def both_passes(*inputs: Any) -> Any:
            output, backward = jax.vjp(function, *inputs)
            return output, *backward(jnp.asarray(draw(output.shape), output.dtype))

        arrays = jax.jit(both_passes)(*(jnp.asarray(draw(shape), dtype) for shape in shapes))
        return [np.asarray(array, np.float32) for array in arrays]

    with jax.default_matmul_precision("highest"):
        wanted = results(plain, jnp.float32)
    narrow = jnp.float32 if precision == "float32" else jnp.bfloat16
    return compared(name, results(ours, narrow), wanted, precision)

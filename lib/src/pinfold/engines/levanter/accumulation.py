"""Accumulating gradients with no traffic between the microbatches.

Levanter gathers every weight, and sums every gradient over the devices, for each microbatch. Here
the weights are gathered once, and each device keeps a sum of its own until the step's end.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from levanter.metrics import Metric, ReductionType, unwrap_metrics
from levanter.trainer import Trainer, WrappedLossFunction

from pinfold.engines.levanter.arrays import with_shardings


def reduced_once(
    trainer: Trainer, loss: Callable[..., Any], frozen: Any, trained: Any, batch: Any, key: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """Return the loss, its gradient and its metrics, in the form that Levanter returns them."""
    devices, rows = trainer.config.data_axis_size, trainer.config.per_device_parallelism
    passes = trainer.TrainBatch.size // (devices * rows)
    spread = trainer.compute_axis_mapping["batch"]
    # Within one device's share, rows are not spread any further.
    mapping = {k: to for k, to in trainer.compute_axis_mapping.items() if to != spread}
    narrowed = trainer.mp.cast_to_compute((frozen, trained))
    frozen, narrow = with_shardings(jax.lax.with_sharding_constraint, narrowed, mapping)
    wrapped = WrappedLossFunction(
        lambda *arguments, key: loss(frozen, *arguments, key=key), trainer.mp, mapping
    )
    arrays, structure = jax.tree.flatten(batch, hax.is_named_array)
    names = [array.axis_names for array in arrays]

    def one_pass(parts: list[jax.Array], key: Any) -> Any:
        example = jax.tree.unflatten(structure, map(hax.named, parts, names))
        differentiate: Any = eqx.filter_value_and_grad(wrapped, has_aux=True)
        (value, metrics), gradient = differentiate(narrow, example, key=key)
        outputs = (value, gradient, unwrap_metrics(metrics))
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), outputs)

    def on_one_device(parts: list[jax.Array], keys: Any) -> list[jax.Array]:
        def add(total: Any, microbatch: Any) -> tuple[Any, None]:
            return hax.shard(jax.tree.map(jnp.add, total, one_pass(*microbatch)), mapping), None

        zeros = jax.tree.map(jnp.zeros_like, shapes)
        return list(jax.tree.leaves(jax.lax.scan(add, zeros, (parts, keys))[0]))

    parts = [leaf.array.reshape(devices, passes, rows, *leaf.array.shape[1:]) for leaf in arrays]
    keys = jax.random.split(key, (devices, passes))
    with hax.axis_mapping(mapping):
        shapes = eqx.filter_eval_shape(one_pass, [part[0, 0] for part in parts], key)
        sums = jax.vmap(on_one_device, spmd_axis_name=spread)(parts, keys)
    means = (total.sum(0) / (devices * passes) for total in sums)
    value, gradient, metrics = jax.tree.unflatten(jax.tree.structure(shapes), means)
    metrics = {name: Metric.from_value(mean, ReductionType.MEAN) for name, mean in metrics.items()}
    return value, hax.shard(gradient, trainer.parameter_axis_mapping), metrics

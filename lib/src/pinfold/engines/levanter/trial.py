"""A run's own model or optimizer, tried on shapes alone."""

from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from levanter.layers.attention import AttentionMask

from pinfold.engines.levanter import optimizer
from pinfold.engines.levanter.config import model_config
from pinfold.engines.levanter.grouped import Groups
from pinfold.engines.levanter.models import Models
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.inventory import InventoryJson
from pinfold.store.records import SettingsJson


def try_out(question: str, run: SettingsJson) -> InventoryJson | float:
    spec = Run.from_dict(run)
    models = Models(spec, model_config(spec, "cpu", "jax_flash"))
    return _inventory(spec, models) if question == "model" else _slots(spec, models)


def _inventory(run: Run, models: Models) -> InventoryJson:
    def forward(model: Any) -> Any:
        tokens = hax.zeros({"batch": 1, "position": run.train.seq_len}, jnp.int32)
        return model(tokens, AttentionMask.causal().with_segment_ids(tokens), key=jax.random.key(0))

    program = eqx.filter_make_jaxpr(forward)(models.shape)[0]
    return {
        "depends_on_placement": "random_bits" in str(program),
        "parameters": [
            (name, (leaf.shape[leaf.is_stacked :], leaf.role))
            for leaf in models.leaves
            for name in leaf.names
        ],
    }


def _slots(run: Run, models: Models) -> float:
    """Return the bytes of optimizer state for each byte that is trained."""
    transformation = optimizer.build(run, models)

    def step(trained: Any) -> Any:
        return transformation.update(
            trained, transformation.init(trained), trained, loss=jnp.zeros(())
        )[1]

    def size(tree: Any) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    moving = Groups(run, models.leaves).moving(models.trained_shape)
    return size(eqx.filter_eval_shape(step, models.trained_shape)) / size(moving)

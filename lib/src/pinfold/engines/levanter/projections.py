"""The layers' matrix products in a training step: their precision, and which are kept."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import haliax as hax
import jax
from haliax.axis import axis_spec_to_tuple
from haliax.nn.scan import ScanCheckpointPolicy
from jax.ad_checkpoint import checkpoint_name

from pinfold.engines.levanter.float8 import float8_product
from pinfold.nodes.train.spec.run import Run

_KEPT = {"mlp": ("self_attn",), "elementwise": ("self_attn", "mlp")}
"""By what is recomputed, the parts of a layer whose products are not."""
_KERNELS = ("cutlass", "ffi_call", "pallas_call", "fused_attn")
"""In the names of the primitives of fused attention."""


def checkpoint_policy(run: Run) -> Any:
    execution = run.execution
    if execution.recompute == "all":
        return execution.gradient_checkpointing
    return _Selective(save_block_internals=_KEPT[execution.recompute])


@dataclasses.dataclass(frozen=True)
class _Selective(ScanCheckpointPolicy):
    """A kernel's own residuals have no name, so it would run again for their sake."""

    def checkpoint(self, carry_name: str, input_name: str, layer: Any) -> Any:
        is_named = jax.checkpoint_policies.save_only_these_names(*self.save_block_internals)

        def is_kept(primitive: Any, *operands: Any, **settings: Any) -> bool:
            is_kernel = any(word in primitive.name for word in _KERNELS)
            return is_kernel or bool(is_named(primitive, *operands, **settings))

        # Outside a scan, as in OLMo 3, XLA would merge the recomputation with the first.
        return eqx.filter_checkpoint(layer, policy=is_kept, prevent_cse="BlockSeq" in carry_name)


def for_training(model: Any, run: Run) -> Any:
    """No array is copied."""
    is_float8 = run.train.precision == "float8"
    if not is_float8 and run.execution.recompute == "all":
        return model

    def wrap(path: Any, node: Any) -> Any:
        names = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        part = next((name for name in names if name in _KEPT["elementwise"]), None)
        if not (part and _is_linear(node)) or "lora" in names:
            return node
        return _Projection(node, part, is_float8)

    return jax.tree.map_with_path(wrap, model, is_leaf=_is_linear)


def _is_linear(node: object) -> bool:
    return isinstance(node, hax.nn.Linear)


class _Projection(eqx.Module):
    linear: Any
    part: str = eqx.field(static=True)
    is_float8: bool = eqx.field(static=True)

    def __call__(self, inputs: Any, *, key: Any = None) -> Any:
        found = self._in_float8(inputs) if self.is_float8 else self.linear(inputs)
        return hax.named(checkpoint_name(found.array, self.part), found.axes)

    def _in_float8(self, inputs: Any) -> Any:
        linear = self.linear
        summed = axis_spec_to_tuple(linear.In)
        inputs, weight = (one.rearrange((..., *summed)) for one in (inputs, linear.weight))
        size = math.prod(axis.size for axis in summed)
        flat = float8_product(*(one.array.reshape(-1, size) for one in (inputs, weight)))
        axes = (*inputs.axes[: -len(summed)], *weight.axes[: -len(summed)])
        found = hax.auto_sharded(hax.named(flat.reshape([axis.size for axis in axes]), axes))
        return found if linear.bias is None else found + linear.bias

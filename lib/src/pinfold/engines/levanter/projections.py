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
"""For each value of `execution.recompute`, the parts of a layer whose products are kept."""
_KERNELS = ("cutlass", "ffi_call", "pallas_call", "fused_attn")
"""Words that identify the primitives of fused attention by their names."""


def checkpoint_policy(run: Run) -> Any:
    execution = run.execution
    if not execution.gradient_checkpointing:
        return _KeepActivations()
    if execution.recompute == "all":
        return True
    return _Selective(save_block_internals=_KEPT[execution.recompute])


@dataclasses.dataclass(frozen=True)
class _KeepActivations(ScanCheckpointPolicy):
    """A policy that keeps a layer's activations for the backward pass, but no copy of its weights.

    Haliax names each weight and multiplies it by a scale, which is 1 here. With no policy, JAX
    takes the result for an activation, and stores it again for every layer in every pass.
    """

    def checkpoint(self, carry_name: str, input_name: str, layer: Any) -> Any:
        def is_kept(primitive: Any, *operands: Any, **_: Any) -> bool:
            is_scaling = primitive.name == "mul" and any(not operand.ndim for operand in operands)
            return not (is_scaling or primitive.name == "name")

        return eqx.filter_checkpoint(layer, policy=is_kept, prevent_cse=False)


@dataclasses.dataclass(frozen=True)
class _Selective(ScanCheckpointPolicy):
    """A checkpoint policy that keeps the named products and the results of attention kernels.

    A kernel's own residuals have no name, so the kernel would otherwise run again to make them.
    """

    def checkpoint(self, carry_name: str, input_name: str, layer: Any) -> Any:
        is_named = jax.checkpoint_policies.save_only_these_names(*self.save_block_internals)

        def is_kept(primitive: Any, *operands: Any, **settings: Any) -> bool:
            is_kernel = any(word in primitive.name for word in _KERNELS)
            return is_kernel or bool(is_named(primitive, *operands, **settings))

        # Outside a scan, as in OLMo 3, XLA would merge the recomputation with the forward pass.
        return eqx.filter_checkpoint(layer, policy=is_kept, prevent_cse="BlockSeq" in carry_name)


def for_training(model: Any, run: Run) -> Any:
    """Wrap a model's projections for float8 and selective recomputation, copying no array."""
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
        outputs = self._in_float8(inputs) if self.is_float8 else self.linear(inputs)
        return hax.named(checkpoint_name(outputs.array, self.part), outputs.axes)

    def _in_float8(self, inputs: Any) -> Any:
        linear = self.linear
        summed = axis_spec_to_tuple(linear.In)
        inputs, weight = (operand.rearrange((..., *summed)) for operand in (inputs, linear.weight))
        size = math.prod(axis.size for axis in summed)
        flat = float8_product(*(operand.array.reshape(-1, size) for operand in (inputs, weight)))
        axes = (*inputs.axes[: -len(summed)], *weight.axes[: -len(summed)])
        outputs = hax.auto_sharded(hax.named(flat.reshape([axis.size for axis in axes]), axes))
        return outputs if linear.bias is None else outputs + linear.bias

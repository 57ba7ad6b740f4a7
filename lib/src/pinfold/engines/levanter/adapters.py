"""Levanter's LoRA, with the adapters held apart from the frozen weights that they sit on."""

import dataclasses
from typing import Any

import equinox as eqx
import haliax as hax
import jax
from levanter.adaptor.lora import LoraConfig, LoraLinear, is_lora_param, loraize

from pinfold.spec.lora import Lora


def with_adapters(model: Any, lora: Lora, key: jax.Array) -> Any:
    # Levanter's default zeroes A. PEFT and the published runs zero B.
    config = LoraConfig(
        target_modules=[f".{name}_proj" for name in lora.resolved().targets],
        r=lora.rank,
        alpha=lora.scale * lora.rank,
        zero_init_b=True,
        a_init_mode="random",
    )
    return loraize(model, config, key)


def adapters_of(model: Any) -> list[Any]:
    """Return the A and B matrices of each adapter in a model."""
    adapters = filter(is_lora_param, jax.tree.leaves(model, is_lora_param))
    return [{"lora_A": adapter.lora_A, "lora_B": adapter.lora_B} for adapter in adapters]


def tables_of(model: Any) -> dict[str, Any]:
    return {"embeddings": model.embeddings, "lm_head": model.lm_head}


def attach(adapters: list[Any], base: Any, adapted_shape: Any, dropout: float = 0.0) -> Any:
    """Put adapters into a base model where `adapted_shape` has them, without copying any array.

    If the embeddings and the head are trained too, they are the last item of `adapters`.
    """
    remaining = iter(adapters)

    def join(shape: Any, part: Any) -> Any:
        if not _is_adapted(shape):
            return part
        noise = dataclasses.replace(shape.lora.dropout, pdrop=dropout)
        return LoraLinear(part, dataclasses.replace(shape.lora, **next(remaining), dropout=noise))

    model = jax.tree.map(join, adapted_shape, base, is_leaf=_is_adapted)
    return dataclasses.replace(model, **tables) if (tables := next(remaining, None)) else model


def _is_adapted(node: object) -> bool:
    return isinstance(node, LoraLinear)


def with_narrow_gradients(model: Any) -> Any:
    """Return the model with a gradient for its B matrices that is faster on a CPU.

    For the usual gradient, XLA's CPU back end would transpose the wide operand, which is slow.
    """

    def change(node: Any) -> Any:
        if not is_lora_param(node):
            return node
        return dataclasses.replace(node, lora_B=_Widening(node.lora_B))

    return jax.tree.map(change, model, is_leaf=is_lora_param)


class _Widening(eqx.Module):
    linear: Any

    def __call__(self, narrow: Any) -> Any:
        weight, rank = self.linear.weight, self.linear.In
        narrow, weight = (operand.rearrange((..., rank)) for operand in (narrow, weight))
        wide = _widen(*(operand.array.reshape(-1, rank.size) for operand in (narrow, weight)))
        axes = (*narrow.axes[:-1], *weight.axes[:-1])
        return hax.auto_sharded(hax.named(wide.reshape([axis.size for axis in axes]), axes))


@jax.custom_vjp
def _widen(narrow: jax.Array, weight: jax.Array) -> jax.Array:
    return narrow @ weight.T


def _widen_back(operands: tuple[jax.Array, jax.Array], wide: jax.Array) -> tuple[Any, Any]:
    narrow, weight = operands
    return wide @ weight, jax.lax.optimization_barrier(narrow.T @ wide).T


_widen.defvjp(lambda *operands: (_widen(*operands), operands), _widen_back)

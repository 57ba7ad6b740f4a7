"""Tensor parallelism, by the plan that transformers ships with each family.

Every parameter becomes a DTensor, so that FSDP, optimizers and checkpoints know how it is split.
The model's code sees only this rank's part, and hooks on the split layers do the collectives.
"""

import fnmatch
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from transformers.integrations import tensor_parallel as collectives

from pinfold.engines.torch.blocks import blocks_of
from pinfold.engines.torch.computed import compute_on_access, own_parameters
from pinfold.engines.torch.devices import local
from pinfold.spec.errors import PinfoldError

_BY_OUTPUTS = ("colwise", "colwise_gather_output")
_BY_INPUTS = ("rowwise", "rowwise_split_input")
_ON_SPLIT_HEADS = "replicated_with_grad_allreduce"
_AGREEMENT = 0.02
"""How far apart two ranks' gradients of one whole tensor may be, as a share of the largest."""


def can_split(model: Any) -> bool:
    styles = _styles(model)
    is_linear = (
        isinstance(getattr(module, "base_layer", module), torch.nn.Linear)
        for module, style in styles.items()
        if style != _ON_SPLIT_HEADS
    )
    known = {*_BY_OUTPUTS, *_BY_INPUTS, _ON_SPLIT_HEADS}
    return bool(styles) and set(styles.values()) <= known and all(is_linear)


def split_tensors(model: Any, mesh: Any) -> None:
    """Split a model of transformers in place. Embeddings, the head and experts stay whole."""
    style_of: dict[Any, tuple[str | None, str]] = {}
    for layer, planned in _styles(model).items():
        _add_collectives(layer, planned, mesh)
        style_of |= {part: (planned, path) for path, part in layer.named_modules()}
    owned = [(module, own_parameters(module)) for module in model.modules()]
    placed: dict[int, Any] = {}
    for module, parameters in owned:
        readers = {}
        for key, tensor in parameters.items():
            style, path = style_of.get(module, (None, ""))
            placement, read = _treatment(style, f"{path}.{key}")
            if id(tensor) not in placed:  # Tied weights stay tied.
                split = distribute_tensor(tensor.detach(), mesh, [placement], src_data_rank=None)
                placed[id(tensor)] = torch.nn.Parameter(split, tensor.requires_grad)
            setattr(module, key, placed[id(tensor)])
            readers[key] = functools.partial(_once_gathered, read, mesh)
        compute_on_access(module, readers)


def check_gradients_agree(model: Any, mesh: Any) -> None:
    """Raise unless each tensor that ranks hold whole has the same gradient on all of them.

    If not, the family's plan has overlooked that the tensor acts on split heads.
    """
    if not (named := _whole_gradients(model)):
        return
    own = torch.stack([gradient.norm() for _, gradient in named])
    most, least = own.clone(), own.clone()
    dist.all_reduce(most, dist.ReduceOp.MAX, mesh.get_group())
    dist.all_reduce(least, dist.ReduceOp.MIN, mesh.get_group())
    if differing := (most - least > _AGREEMENT * most).nonzero().flatten().tolist():
        raise PinfoldError(
            f"transformers' plan for splitting this family gives {named[differing[0]][0]} another "
            "gradient on each rank. Unset execution.mesh.tensor."
        )


def average_whole_gradients(model: Any, mesh: Any) -> None:
    """Average the gradients of the tensors that ranks hold whole, so that the copies stay equal.

    A GPU's kernels may round one sum in another way on each rank.
    """
    for _, gradient in _whole_gradients(model):
        dist.all_reduce(gradient, group=mesh.get_group())
        gradient /= mesh.size()


def _whole_gradients(model: Any) -> list[tuple[str, Any]]:
    return [
        (name, local(tensor.grad))
        for name, tensor in model.named_parameters()
        if tensor.grad is not None and tensor.placements[-1].is_replicate()
    ]


def _styles(model: Any) -> dict[Any, str]:
    """Return the plan's style for each module in the blocks that it names, but for experts."""
    plan = {p: style for p, style in (model.tp_plan or {}).items() if "experts" not in p.split(".")}
    in_blocks = set(blocks_of(model).modules())
    return {
        module: style
        for name, module in model.named_modules()
        for pattern, style in plan.items()
        if module in in_blocks
        and name.count(".") == pattern.count(".")
        and fnmatch.fnmatchcase(name, pattern)
    }


def _treatment(style: str | None, name: str) -> tuple[Any, Any]:
    """Return how a parameter is placed, and the function through which its module reads it.

    `name` is its name within a layer that has this style, which may have an adapter.
    """
    if style in _BY_OUTPUTS:
        return (Replicate(), _shared) if "lora_A" in name else (Shard(0), _own_part)
    if style in _BY_INPUTS and name.endswith("bias"):
        return Replicate(), _share_of_bias
    if style in _BY_INPUTS:
        return (Replicate(), _shared) if "lora_B" in name else (Shard(1), _own_part)
    return Replicate(), _shared if style == _ON_SPLIT_HEADS else _own_part


def _once_gathered(read: Any, mesh: Any, parameter: Any) -> Any:
    """Read a parameter that FSDP has gathered. While it is sharded, FSDP must find it as it is."""
    return parameter if parameter.device_mesh.ndim > 1 else read(parameter, mesh)


def _own_part(parameter: Any, mesh: Any) -> Any:
    return parameter.to_local()


def _shared(parameter: Any, mesh: Any) -> Any:
    """Read a whole tensor that each rank applies to its own part, so that gradients are summed."""
    # A copy, since the compiler refuses this function a view of what FSDP fills in place.
    return collectives.all_reduce_backward(parameter.to_local().clone(), mesh)


def _share_of_bias(parameter: Any, mesh: Any) -> Any:
    """Read a bias that every rank adds before their outputs are summed."""
    return _shared(parameter, mesh) / mesh.size()


def _add_collectives(layer: Any, style: str, mesh: Any) -> None:
    def before(_: Any, inputs: tuple[Any]) -> Any:
        if style in _BY_OUTPUTS:
            return collectives.all_reduce_backward(inputs[0], mesh)
        return collectives.split(inputs[0], mesh) if style == "rowwise_split_input" else None

    def after(_: Any, inputs: Any, output: Any) -> Any:
        if style in _BY_INPUTS:
            # The sum is taken in place, and recomputation may have kept the product.
            return collectives.all_reduce_forward(output.clone(), mesh)
        return collectives.all_gather(output, mesh) if style == "colwise_gather_output" else None

    if style != _ON_SPLIT_HEADS:
        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(after)

"""Giving weights to a model that was built on the `meta` device, with no whole copy on any rank."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

from pinfold.engines.torch.blocks import blocks_of
from pinfold.engines.torch.computed import compute_on_access, own_parameters

MakeTensor = Callable[[str], Any]
"""A function that returns the whole value of the parameter or buffer with this name."""


def allocate(model: Any, device: Any) -> None:
    """Give a model's tensors uninitialized memory on a device, and keep tied weights tied."""
    usual = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to_empty(device=device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(usual)


def fill(model: Any, make: MakeTensor, rank: int = 0, ranks: int = 1) -> None:
    """Fill an allocated model's parameters and buffers, or this rank's shards of them.

    The ranks take turns, so each tensor is drawn or read once in the whole job.
    """
    named = [*model.named_parameters(), *model.named_buffers(remove_duplicate=False)]
    with torch.no_grad():
        for turn in itertools.batched(named, ranks):
            own = make(turn[rank][0]) if rank < len(turn) else None
            for maker, (_, tensor) in enumerate(turn):
                _copy_from(maker, own if maker == rank else None, tensor, is_alone=ranks == 1)
            del own  # Before the next one is made.


def _copy_from(maker: int, value: Any, tensor: Any, is_alone: bool) -> None:
    if is_alone:
        tensor.copy_(value)
        return
    if value is None:
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    else:
        whole = value.to(tensor.device, tensor.dtype).contiguous()
    dist.broadcast(whole, maker)
    if isinstance(tensor, DTensor):
        whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(whole)


def streaming(model: Any, make: MakeTensor, device: Any) -> Any:
    """Make a model on `meta` run by fetching each weight as it is used, and return the model.

    Blocks are recomputed in a backward pass, so that autograd keeps none of their weights.
    """
    for block in blocks_of(model):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    names = {id(tensor): name for name, tensor in model.named_parameters()}
    owned = [(path, module, own_parameters(module)) for path, module in model.named_modules()]
    stand_in_for_parameters(model, device)
    for path, module, parameters in owned:
        for key, _ in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, key, make(f"{path}.{key}".lstrip(".")).to(device))
        fetching = {
            key: functools.partial(_fetched, make, names[id(tensor)])
            for key, tensor in parameters.items()
        }
        compute_on_access(module, fetching)
    return model.eval()


def stand_in_for_parameters(model: Any, device: Any) -> None:
    """Replace each parameter by one that has its shape, is on a device, and takes no memory."""
    stand_ins = {
        tensor: torch.nn.Parameter(
            torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape), False
        )
        for tensor in model.parameters()
    }
    for module in model.modules():
        for key, tensor in own_parameters(module).items():
            setattr(module, key, stand_ins[tensor])


def _fetched(make: MakeTensor, name: str, stand_in: Any) -> Any:
    return make(name).to(stand_in.device, stand_in.dtype)

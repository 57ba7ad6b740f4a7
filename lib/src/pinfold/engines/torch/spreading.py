"""Making a model ready to train: compiled, recomputed, and spread over the devices."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from pinfold.engines.torch.float8 import use_float8
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError

_MLPS = ("mlp", "feed_forward", "ffn")
_PRODUCTS = [getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "_scaled_mm")]
_PREFETCHED_BLOCKS = 2


def spread(model: Any, run: Run, device: Any, ranks: int) -> Any:
    """Prepare a model for training in place, and return the model or its DDP wrapper to call."""
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    if not run.torch:  # Take the largest list: the first may be, say, a vision tower's.
        lists.sort(key=lambda modules: -sum(p.numel() for p in modules.parameters()))
    if not (blocks := next(iter(lists), None)):
        raise InputError("The model must keep its blocks in a torch.nn.ModuleList.")
    if run.train.precision == "float8":
        use_float8(blocks)
    recompute = run.execution.gradient_checkpointing and run.execution.recompute
    for block in blocks:
        if recompute in ("mlp", "elementwise"):
            _recompute_mlp(block, keeps_products=recompute == "elementwise")
        # Blocks share one program, so a deep model compiles as quickly as a shallow one.
        if run.execution.compile:
            # Only a task's rows keep their padding, and so their length.
            exact = {"emulate_precision_casts": True}
            block.forward = torch.compile(block.forward, dynamic=not run.torch, options=exact)
        if recompute == "all":
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    copies, shards, _ = run.execution.mesh.sizes(ranks, run.model.width)
    if shards > 1:
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        sizes = {"data": copies, "fsdp": shards} if copies > 1 else {"fsdp": shards}
        mesh = dist.init_device_mesh(
            device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
        )
        for part in (*blocks, model):
            fully_shard(part, mesh=mesh)
        if run.execution.overlap:
            _gather_ahead(list(blocks))
        for method in ("logits", "scores"):
            if inspect.ismethod(getattr(model, method, None)):
                register_fsdp_forward_method(model, method)
        return model
    model.to(device)
    if ranks == 1 or not any(tensor.requires_grad for tensor in model.parameters()):
        return model
    # Else DDP regroups the gradients after its first step, and a resumed run sums in another order.
    keeps_order = device.type == "cpu" or run.execution.deterministic
    return torch.nn.parallel.DistributedDataParallel(
        model,
        find_unused_parameters=keeps_order or run.model.is_foreign,
        gradient_as_bucket_view=True,
    )


def _recompute_mlp(block: Any, keeps_products: bool) -> None:
    """Recompute a block's MLP inside the block's program, which is still compiled as a whole."""
    mlp = next(filter(None, (getattr(block, name, None) for name in _MLPS)), None)
    if not isinstance(mlp, torch.nn.Module):
        raise InputError(
            f"execution.recompute needs blocks with a module named {' or '.join(_MLPS)}, and "
            f"{type(block).__name__} has none. Unset it."
        )
    keeping = functools.partial(create_selective_checkpoint_contexts, _PRODUCTS)
    options, inner = {"context_fn": keeping} if keeps_products else {}, mlp.forward

    def forward(*inputs: Any) -> Any:
        return checkpoint(inner, *inputs, use_reentrant=False, **options)

    mlp.forward = forward


def _gather_ahead(blocks: list[Any]) -> None:
    """Prefetch several blocks' weights. FSDP alone goes one block ahead, at the host's pace."""
    for number, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[number + 1 :][:_PREFETCHED_BLOCKS])
        block.set_modules_to_backward_prefetch(blocks[:number][::-1][:_PREFETCHED_BLOCKS])


@contextlib.contextmanager
def accumulating(caller: Any, run: Run, is_last: bool) -> Iterator[None]:
    """Wrap a microbatch's forward and backward passes, to control when ranks sum their gradients.

    DDP always sums only after the last microbatch, since its gradients are not sharded.
    """
    is_ddp = isinstance(caller, torch.nn.parallel.DistributedDataParallel)
    if run.execution.reduce_once and hasattr(caller, "set_requires_gradient_sync"):
        caller.set_requires_gradient_sync(is_last)
    with caller.no_sync() if is_ddp and not is_last else contextlib.nullcontext():
        yield

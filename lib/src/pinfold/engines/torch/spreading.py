"""Making a model ready to train: compiled, recomputed, and spread over the devices."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from pinfold.engines.torch.blocks import blocks_of
from pinfold.engines.torch.computed import compute_on_access, own_parameters
from pinfold.engines.torch.float8 import use_float8
from pinfold.engines.torch.layout import Layout
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError

_MLPS = ("mlp", "feed_forward", "ffn")
_PRODUCTS = [getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "_scaled_mm")]
_PREFETCHED_BLOCKS = 2


def spread(model: Any, run: Run, layout: Layout) -> None:
    """Prepare a model for training in place. It may still be on the `meta` device."""
    blocks = blocks_of(model, is_task=bool(run.torch))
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
    if layout.tensor > 1:
        # A task has no such plan, and its process need not import transformers.
        from pinfold.engines.torch.tensor_parallel import split_tensors

        split_tensors(model.inner, layout.tensor_mesh)
    if layout.is_sharded:
        _shard(model, list(blocks), run, layout)
    if uses_autocast(model, run, layout) and not run.torch and layout.tensor == 1:
        _narrow_experts(blocks)


def uses_autocast(model: Any, run: Run, layout: Layout) -> bool:
    """Return whether autocast gives bfloat16. Otherwise FSDP gathers the weights in that type."""
    if run.train.compute_type != "bfloat16":
        return False
    # A task's code may count on weights in float32.
    return bool(run.torch) or not layout.is_sharded or _needs_float32(model.inner)


def _needs_float32(model: Any) -> bool:
    """Return whether a model of transformers keeps weights, or computes with buffers, in float32.

    FSDP narrows all parameters and no buffer. RoPE casts its own results, and a scalar needs none.
    """
    buffers = (tensor for name, tensor in model.named_buffers() if not name.endswith("inv_freq"))
    has_tables = any(tensor.is_floating_point() and tensor.ndim for tensor in buffers)
    return has_tables or bool(model._keep_in_fp32_modules_strict)


def _shard(model: Any, blocks: list[Any], run: Run, layout: Layout) -> None:
    from torch.distributed import fsdp

    policy = fsdp.MixedPrecisionPolicy()
    if run.train.compute_type == "bfloat16" and not uses_autocast(model, run, layout):
        # A family makes its blocks' inputs in the types that it wants, such as RoPE's in float32.
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for part in (*blocks, model):
        fsdp.fully_shard(part, mesh=layout.fsdp_mesh, mp_policy=policy)
    if run.execution.overlap:
        _gather_ahead(blocks)
    method = "logits" if run.torch else "scores"
    if inspect.ismethod(getattr(model, method, None)):
        fsdp.register_fsdp_forward_method(model, method)


def _narrow_experts(blocks: Any) -> None:
    """Make fused experts follow autocast. transformers computes them in their weights' type."""

    def narrow(weight: Any) -> Any:
        return weight.bfloat16() if torch.is_autocast_enabled(weight.device.type) else weight

    for module in blocks.modules():
        if type(module).__name__.endswith("Experts"):
            stacked = (name for name, tensor in own_parameters(module).items() if tensor.ndim == 3)
            compute_on_access(module, dict.fromkeys(stacked, narrow))


def replicated(model: Any, run: Run, layout: Layout) -> Any:
    """Return what a step calls: the model, or its DDP wrapper if each rank holds all of it."""
    is_trained = any(tensor.requires_grad for tensor in model.parameters())
    if layout.is_sharded or layout.ranks == 1 or not is_trained:
        return model
    # Else DDP regroups the gradients after its first step, and a resumed run sums in another order.
    keeps_order = layout.device.type == "cpu" or run.execution.deterministic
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

    Copies of a model sum theirs only after the last microbatch, since that takes no memory.
    """
    is_ddp = isinstance(caller, torch.nn.parallel.DistributedDataParallel)
    if run.execution.reduce_once and hasattr(caller, "set_requires_gradient_sync"):
        caller.set_requires_gradient_sync(is_last)
    if hasattr(caller, "set_requires_all_reduce"):
        caller.set_requires_all_reduce(is_last)
    with caller.no_sync() if is_ddp and not is_last else contextlib.nullcontext():
        yield

"""Looking at parts of a step: its memory, its loader, its collectives and its tensors."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from pinfold.engines.torch.batches import Batch
from pinfold.machine import process_peak_gib
from pinfold.preflight.devices import GIB

_LOADER_SECONDS = 3.0
_ALLREDUCE_BYTES = 25 * 2**20
"""The size of one of DDP's gradient buckets."""


def peak_memory_gib(device: Any) -> float:
    """Return the peak of torch's allocations on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return float(torch.cuda.max_memory_allocated(device) / GIB)
    return process_peak_gib()


def batches_per_second(batches: Iterator[Batch], workers: int) -> float:
    """Time the loader, once its processes have started and their prefetched batches are used up."""
    for _ in itertools.islice(batches, 1 + 2 * workers):
        pass
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _LOADER_SECONDS:
        next(batches)
        count += 1
    return count / seconds


def allreduce_gb_per_second(device: Any) -> float:
    """Measure the bus bandwidth, as NCCL's own tests define it, as the median of ten tries."""
    bucket, ranks, seconds = (
        torch.zeros(_ALLREDUCE_BYTES // 4, device=device),
        dist.get_world_size(),
        [],
    )
    for _ in range(12):
        started = time.perf_counter()
        dist.all_reduce(bucket)
        bucket[0].item()
        seconds.append(time.perf_counter() - started)
    return float(_ALLREDUCE_BYTES * 2 * (ranks - 1) / ranks / statistics.median(seconds[2:]) / 1e9)


@contextlib.contextmanager
def capturing(model: Any) -> Iterator[dict[str, Any]]:
    """Capture the input, output and output gradient of each module with weights of its own."""
    tensors: dict[str, Any] = {}

    def keep(name: str, tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor):
            tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()

    def watch(name: str, module: Any, inputs: tuple[Any, ...], output: Any) -> None:
        keep(f"{name}.input", inputs and inputs[0])
        keep(f"{name}.output", output)
        if getattr(output, "requires_grad", False):
            output.register_hook(functools.partial(keep, f"{name}.output_gradient"))

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and list(module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(functools.partial(watch, name)))
        yield tensors

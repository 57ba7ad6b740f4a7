"""The checks that need only torch."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pinfold.doctor import check
from pinfold.doctor.check import Figures, Setting, compared, median_seconds, require
from pinfold.engines.torch.attention import PackedRows, avoid_cudnn_attention
from pinfold.engines.torch.float8 import float8_product
from pinfold.engines.torch.losses import fused_losses

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
_PRECISION = "bfloat16" if HAS_GPU else "float32"
_NARROW = getattr(torch, _PRECISION)


def devices(setting: Setting) -> Figures:
    check.require_platform(setting, "gpu" if HAS_GPU else "cpu")
    names = [f"cuda:{n}" for n in range(torch.cuda.device_count())] or ["cpu"]
    rates = [teraflops(name) for name in names]
    kind = torch.cuda.get_device_name() if HAS_GPU else "CPU"
    return {
        "kind": kind,
        "devices": len(names),
        "slowest_teraflops": min(rates),
        "teraflops": rates,
    }


def teraflops(device: str) -> float:
    side = 8192 if HAS_GPU else 1024
    matrix = torch.randn(side, side)
    placed = matrix.to(device, _NARROW)
    check.require_product(device, (placed @ placed)[:8].float().cpu(), matrix[:8] @ matrix)
    return float(2 * side**3 / median_seconds(lambda: (placed @ placed)[0, 0].item()) / 1e12)


def collectives(setting: Setting) -> Figures:
    ranks = torch.cuda.device_count() if HAS_GPU else 2
    if ranks == 1:
        return {"why": "It needs a second GPU."}
    for library in ("GLOO", "NCCL") if sys.platform == "linux" else ():
        os.environ[f"{library}_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.spawn(_reduce, (ranks, setting.scratch), ranks)
    return dict(json.loads((setting.scratch / "collectives.json").read_bytes()))


def _reduce(rank: int, ranks: int, scratch: Path) -> None:
    device = torch.device(DEVICE, rank if HAS_GPU else None)
    if HAS_GPU:
        torch.cuda.set_device(device)
    meeting = f"file://{scratch}/meeting"
    dist.init_process_group("nccl" if HAS_GPU else "gloo", meeting, world_size=ranks, rank=rank)
    values = torch.full((2**26 if HAS_GPU else 2**20,), rank + 1.0, device=device)
    dist.all_reduce(values)
    require((values == ranks * (ranks + 1) / 2).all(), f"Rank {rank} got a wrong sum.")

    def once() -> None:
        dist.all_reduce(values)
        values[0].item()

    rate = check.bus_gb_per_second(values.nbytes, ranks, median_seconds(once))
    if rank == 0:
        figures = {"devices": ranks, "allreduce_gb_per_second": rate}
        (scratch / "collectives.json").write_text(json.dumps(figures))
    # A thread of the group that outlives the interpreter can abort the process as it exits.
    dist.destroy_process_group()


def attention(setting: Setting) -> Figures:
    avoid_cudnn_attention()
    index = torch.arange(1024, device=DEVICE)
    segments, figures = torch.stack([index // 300, 0 * index]), Figures()
    shapes = [(2, heads, len(index), 64) for heads in (8, 2, 2)]
    for name, window in {"packed": None, "windowed": 100}.items():
        behind = index[:, None] - index
        is_near = (behind >= 0) & (behind < (window or len(index)))
        mask = (segments[:, None, :, None] == segments[:, None, None, :]) & is_near

        def plain(query: Any, key: Any, value: Any, mask: Any = mask) -> Any:
            key, value = (tensor.repeat_interleave(4, 1) for tensor in (key, value))
            return (query @ key.mT / 8).masked_fill(~mask, -torch.inf).softmax(-1) @ value

        def ours(*heads: Any, window: int | None = window) -> Any:
            return PackedRows(segments).attend(*heads, window=window)

        figures |= _held(name, ours, plain, shapes, _PRECISION)
    return figures


def loss(setting: Setting) -> Figures:
    targets = torch.randint(20_000, (1000,), device=DEVICE)

    def ours(hidden: Any, weight: Any) -> Any:
        head = torch.nn.Module()
        head.weight, head.bias = weight / 8, None
        return fused_losses(head, hidden, targets, 300, is_compiled=HAS_GPU)[0]

    def plain(hidden: Any, weight: Any) -> Any:
        return torch.nn.functional.cross_entropy(hidden @ weight.T / 8, targets, reduction="none")

    return _held("fused", ours, plain, [(1000, 64), (20_000, 64)], _PRECISION)


def float8(setting: Setting) -> Figures:
    if HAS_GPU and torch.cuda.get_device_capability() < (8, 9):
        return {"why": "It needs a GPU with FP8, such as an H100."}
    shapes = [(250, 256), (512, 256)]
    return _held("float8", float8_product, lambda rows, weight: rows @ weight.T, shapes, "float8")


def _held(
    name: str, tested: Callable[..., Any], plain: Callable[..., Any], shapes: Any, precision: str
) -> Figures:
    def results(function: Callable[..., Any], dtype: Any) -> list[Any]:
        torch.manual_seed(0)
        inputs = [torch.randn(shape).to(DEVICE, dtype).requires_grad_() for shape in shapes]
        output = function(*inputs)
        gradients = torch.autograd.grad(output, inputs, torch.randn(output.shape).to(output))
        return [tensor.detach().float() for tensor in (output, *gradients)]

    narrow = torch.float32 if precision == "float32" else torch.bfloat16
    return compared(name, results(tested, narrow), results(plain, torch.float32), precision)

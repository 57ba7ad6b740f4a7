"""Setting torch up, and exchanging values between ranks."""

import datetime
import os
import platform
import shutil
import socket
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from pinfold.engines import processor
from pinfold.engines.engine import RankInfo
from pinfold.engines.torch.attention import avoid_cudnn_attention
from pinfold.engines.torch.cpu_products import use_onednn_for_products
from pinfold.machine import CPU_COMPILER, usable_cores
from pinfold.spec.accelerators import peak_flops_of
from pinfold.spec.errors import PinfoldError
from pinfold.store.cache import cache_folder
from pinfold.store.records import HardwareFacts

COLLECTIVE_TIMEOUT = datetime.timedelta(hours=2)
"""How long ranks wait for each other. It is long, since rank 0 may be tokenizing or exporting.

A dead rank does not take this long to notice: the gang reports it at once.
"""


def start_torch(rank_info: RankInfo, is_deterministic: bool = False) -> Any:
    """Start torch and return this process's device. Runs on a machine share compiled programs."""
    placement, device = rank_info.placement, torch.device("cpu")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder("inductor") / processor.features())
    avoid_cudnn_attention()
    if is_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # This also keeps the compiler from choosing kernels by their time.
        torch.use_deterministic_algorithms(True)
    on_loopback = (rank_info.coordinator or "").startswith("127.")
    if placement.platform == "gpu":
        if (gpus := torch.cuda.device_count()) < placement.processes:
            raise PinfoldError(
                f"This job needs {placement.processes} GPU(s) a node, but torch found {gpus} on "
                f"{platform.node()}. Check the driver, and the profile's accelerator."
            )
        device = torch.device("cuda", rank_info.rank % placement.processes)
        torch.cuda.set_device(device)
    else:
        use_onednn_for_products()
        neighbours = placement.ranks if on_loopback else placement.processes
        threads = max(1, usable_cores() // neighbours)
        # Setting the number also makes MKL split the small products within attention, which is
        # slower and may round otherwise. So whether it is set must not depend on the environment,
        # and only a single process starts without the variables that decide torch's default.
        if placement.processes > 1 or torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
    if rank_info.coordinator:
        host, _, port = rank_info.coordinator.rpartition(":")
        store = dist.TCPStore(host.strip("[]"), int(port), placement.ranks, rank_info.rank == 0)
        # gloo would listen where the host's name points, often at loopback. The last rank is on
        # another host if any is, so it knows rank 0 by an address that all can reach.
        if rank_info.rank == placement.ranks - 1:
            store.set("leader", socket.getaddrinfo(host.strip("[]"), port)[0][4][0])
        if interface := _interface_towards(store.get("leader").decode(), int(port)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=rank_info.rank,
            world_size=placement.ranks,
            timeout=COLLECTIVE_TIMEOUT,
        )
    return device


def require_compiler(device: Any) -> None:
    """Raise unless this node has what `torch.compile` builds with. A GPU needs a compiler too."""
    variable, usual = ("CC", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", [CPU_COMPILER])
    compilers = [os.environ[variable]] if os.environ.get(variable) else usual
    headers = Path(sysconfig.get_paths()["include"], "Python.h")
    if not any(map(shutil.which, compilers)):
        lacking = " or ".join(compilers)
    elif not headers.exists():
        lacking = f"Python's headers ({headers})"
    else:
        return
    raise PinfoldError(
        f"torch.compile needs {lacking} on {platform.node()}. Install that there or in the job's "
        "image, or pass --compile off."
    )


def _interface_towards(address: str, port: int) -> str | None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((address, port))  # This sends nothing.
        local_address = route.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(
        (name for name, addresses in interfaces if local_address in (a.address for a in addresses)),
        None,
    )


def describe_hardware(device: Any, ranks: int, precision: str) -> HardwareFacts:
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
        peak = peak_flops_of(kind) if precision == "bfloat16" else None
        return {
            "platform": "gpu",
            "devices": ranks,
            "kind": kind,
            "peak_flops": peak and peak * ranks,
        }
    matrix = torch.ones((processor.MATRIX_SIZE,) * 2)
    library = f"torch {torch.__version__} on {torch.get_num_threads()}"
    peak = processor.peak_flops(library, lambda: matrix @ matrix) * ranks
    return {"platform": "cpu", "devices": ranks, **processor.identity(), "peak_flops": peak}


def gathered(tensor: Any) -> Any:
    """Return a tensor on its device, gathered from all ranks if it is sharded."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def whole(tensor: Any) -> Any:
    return gathered(tensor).cpu()


def local(tensor: Any) -> Any:
    """Return this rank's part of a tensor, in the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def summed(values: list[float]) -> list[float]:
    """Sum each value over all ranks."""
    totals = torch.tensor(values, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(totals)
    return list(totals.tolist())


def summed_on_device(values: list[Any], device: Any) -> Any:
    """Sum each of some tensors over its elements and over all ranks, with no wait on the host."""
    totals = torch.stack(
        [each.to(device, torch.float64, non_blocking=True).sum() for each in values]
    )
    if dist.is_initialized():
        dist.all_reduce(totals)
    return totals


def on_their_way(values: Any) -> Callable[[], list[float]]:
    """Start copying a vector to the host, and return a function that waits for it."""
    device, arriving = values.device, values.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def fetch() -> list[float]:
        if arrived:
            with torch.cuda.device(device):  # A new thread's own device is the first GPU.
                arrived.synchronize()
        return list(arriving.tolist())

    return fetch


def from_first_rank(value: Any) -> Any:
    carried = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(carried, device=torch.device("cpu"))
    return carried[0]


def from_every_rank[T](value: T) -> list[T]:
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def largest(count: int) -> int:
    """Return the largest of all ranks' counts."""
    most = torch.tensor(count)
    if dist.is_initialized():
        dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)

"""The devices that a job will find: on this machine, or as a profile describes them."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from pinfold.machine import gpu_memories, installed_versions
from pinfold.spec.accelerators import Platform
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError
from pinfold.spec.run import Run

GIB = 2**30
GPU_MEMORY_SHARE = 0.9
"""What workers let JAX take. Its own default of 0.75 wastes a fifth; NCCL needs the rest."""
_CORE_FLOPS = 50e9
"""A guess at a recent core's float32 matrix product."""


@dataclass(frozen=True)
class Hardware:
    platform: Platform
    devices: int | None
    """Over all nodes."""
    memory_gib: float | None
    """What a run can use of one device. None, like `devices`, where only JAX could tell."""
    kind: str = "CPU"
    peak_flops: float | None = None
    """Of one device, in bfloat16."""


def hardware_of(cluster: Cluster, run: Run) -> Hardware:
    variables = {name: str(value) for name, value in (cluster.env or {}).items()} | os.environ
    nodes, device = cluster.node_count, cluster.device
    if device:
        usable = device.memory_gib * (_gpu_share(variables) if device.platform == "gpu" else 1)
        devices = nodes * device.per_node
        return Hardware(device.platform, devices, usable, device.kind, device.peak_flops)
    is_torch, wanted = bool(run.torch), run.execution.devices
    here = _torch_gpus(wanted) if is_torch and cluster.is_this_machine else local_hardware()
    if cluster.is_this_machine and here.platform != "cpu":
        return here
    forced = re.search(r"host_platform_device_count=([1-9]\d*)", variables.get("XLA_FLAGS", ""))
    per_node = int(forced[1]) if forced else 1
    if is_torch:
        per_node = -(-(wanted or 1) // nodes)
    memory, cores = cluster.memory_gib, float(cluster.cpus or 1)
    if cluster.is_this_machine:
        memory, cores = _host_memory() / GIB / nodes, (os.cpu_count() or 1) / nodes
    peak = cores * _CORE_FLOPS / per_node
    return Hardware("cpu", nodes * per_node, memory and memory / per_node, "CPU", peak)


@functools.cache
def local_hardware() -> Hardware:
    installed = installed_versions()
    if os.environ.get("JAX_PLATFORMS") != "cpu":
        if "libtpu" in installed:
            return Hardware("tpu", None, None, "TPU")
        if any(name.startswith("jax-cuda") for name in installed):
            return _gpus()
    return Hardware("cpu", None, None)


def has_cuda(packages: Iterable[str]) -> bool:
    """Whether the torch among these is a CUDA build, which alone depends on NVIDIA's libraries."""
    return any(name.startswith("nvidia-cudnn") for name in packages)


def _torch_gpus(wanted: int | None) -> Hardware:
    """The usual build of torch is for CUDA, so having it does not mean that a GPU is expected."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not has_cuda(installed_versions()) or not (found := _gpus().devices):
        return Hardware("cpu", None, None)
    return dataclasses.replace(_gpus(), devices=min(found, wanted or found))


def _gpu_share(variables: Mapping[str, str]) -> float:
    text = variables.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or str(GPU_MEMORY_SHARE)
    with contextlib.suppress(ValueError):
        if (share := float(text)) > 0:
            return share
    raise InputError(f"XLA_PYTHON_CLIENT_MEM_FRACTION must be a share such as 0.9, not {text!r}.")


def _gpus() -> Hardware:
    try:
        mebibytes = list(map(float, gpu_memories()))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = len(visible.split(",")) if visible else len(mebibytes)
        return Hardware("gpu", devices, min(mebibytes) / 1024 * _gpu_share(os.environ), "GPU")
    except ValueError:  # There is none, or the driver gives no size.
        return Hardware("gpu", None, None, "GPU")


def _host_memory() -> int:
    total = int(psutil.virtual_memory().total)
    with contextlib.suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total

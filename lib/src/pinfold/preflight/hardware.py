"""The devices that a job will find: on this machine, or as a profile describes them."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from pinfold.machine import installed_versions
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.devices import GIB, Hardware, gpu_share, local_gpus, local_hardware
from pinfold.spec.cluster import Cluster

_CORE_FLOPS = 50e9
"""A guess at a recent core's FLOP/s in float32 matrix products."""


def hardware_of(cluster: Cluster, run: Run) -> Hardware:
    variables = {name: str(value) for name, value in (cluster.env or {}).items()} | os.environ
    nodes, device = cluster.node_count, cluster.device
    if device:
        usable = device.memory_gib * (gpu_share(variables) if device.platform == "gpu" else 1)
        devices = nodes * device.per_node
        return Hardware(device.platform, devices, usable, device.kind, device.peak_flops)
    is_by_process, wanted = run.traits.has_process_per_device, run.execution.devices
    here = torch_gpus(wanted) if is_by_process and cluster.is_this_machine else local_hardware()
    if cluster.is_this_machine and here.platform != "cpu":
        return here
    forced = re.search(r"host_platform_device_count=([1-9]\d*)", variables.get("XLA_FLAGS", ""))
    per_node = int(forced[1]) if forced else 1
    if is_by_process:
        per_node = -(-(wanted or 1) // nodes)
    memory, cores = cluster.memory_gib, float(cluster.cpus or 1)
    if cluster.is_this_machine:
        memory, cores = host_memory() / GIB / nodes, (os.cpu_count() or 1) / nodes
    peak = cores * _CORE_FLOPS / per_node
    return Hardware("cpu", nodes * per_node, memory and memory / per_node, "CPU", peak)


def has_cuda(packages: Iterable[str]) -> bool:
    """Whether the torch among these is a CUDA build, which alone depends on NVIDIA's libraries."""
    return any(name.startswith("nvidia-cudnn") for name in packages)


def torch_gpus(wanted: int | None) -> Hardware:
    """Return the GPUs that torch will use here, or the CPU if there are none.

    The usual build of torch is for CUDA, so having it does not mean that a GPU is expected.
    """
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not has_cuda(installed_versions()) or not (count := local_gpus().devices):
        return Hardware("cpu", None, None)
    return dataclasses.replace(local_gpus(), devices=min(count, wanted or count))


def host_memory() -> int:
    """Return the bytes of memory that this machine has, or that its container may use."""
    total = int(psutil.virtual_memory().total)
    with contextlib.suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total

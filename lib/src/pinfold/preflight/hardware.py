"""The devices that a worker on this machine will find."""

import contextlib
import functools
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from pinfold.pins.environment import installed_versions

GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    platform: Literal["cpu", "gpu", "tpu"]
    devices: int | None
    memory_gib: float | None
    """Of one device. None, like `devices`, where only JAX could tell."""


@functools.cache
def local_hardware() -> Hardware:
    installed = installed_versions()
    if os.environ.get("JAX_PLATFORMS") != "cpu":
        if "libtpu" in installed:
            return Hardware("tpu", None, None)
        if any(name.startswith("jax-cuda") for name in installed):
            return _gpus()
    forced = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    devices = int(forced[1]) if forced else 1
    return Hardware("cpu", devices, _host_memory() / GIB / devices)


def _gpus() -> Hardware:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
        mebibytes = [float(line) for line in output.stdout.split()]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = len(visible.split(",")) if visible else len(mebibytes)
        return Hardware("gpu", devices, min(mebibytes) / 1024)
    except (OSError, subprocess.SubprocessError, ValueError):
        return Hardware("gpu", None, None)


def _host_memory() -> int:
    total = int(psutil.virtual_memory().total)
    with contextlib.suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total

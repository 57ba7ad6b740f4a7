"""This machine's accelerators, as far as they can be told without a framework."""

import contextlib
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass

from pinfold.machine import gpu_memories, installed_versions
from pinfold.spec.accelerators import Platform
from pinfold.spec.errors import InputError

GIB = 2**30
GPU_MEMORY_SHARE = 0.9
"""The share of a GPU that JAX may take. Its default, 0.75, wastes a fifth; NCCL needs the rest."""


@dataclass(frozen=True)
class Hardware:
    platform: Platform
    devices: int | None
    """The number of devices over all nodes."""
    memory_gib: float | None
    """The memory that a run can use of a device. It and `devices` are None if only JAX knows."""
    kind: str = "CPU"
    peak_flops: float | None = None
    """The peak FLOP/s of one device, in bfloat16."""


@functools.cache
def local_hardware() -> Hardware:
    installed = installed_versions()
    if os.environ.get("JAX_PLATFORMS") != "cpu":
        if "libtpu" in installed:
            return Hardware("tpu", None, None, "TPU")
        if any(name.startswith("jax-cuda") for name in installed):
            return local_gpus()
    return Hardware("cpu", None, None)


def gpu_share(variables: Mapping[str, str]) -> float:
    text = variables.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or str(GPU_MEMORY_SHARE)
    with contextlib.suppress(ValueError):
        if (share := float(text)) > 0:
            return share
    raise InputError(f"XLA_PYTHON_CLIENT_MEM_FRACTION must be a share such as 0.9, not {text!r}.")


def local_gpus() -> Hardware:
    try:
        mebibytes = list(map(float, gpu_memories()))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = len(visible.split(",")) if visible else len(mebibytes)
        return Hardware("gpu", devices, min(mebibytes) / 1024 * gpu_share(os.environ), "GPU")
    except ValueError:  # There is no GPU, or the driver gives no size.
        return Hardware("gpu", None, None, "GPU")

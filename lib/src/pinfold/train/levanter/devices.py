"""Setting JAX up, and describing what it found."""

import contextlib
import os
import platform
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from fray.device_flops import device_flops_for_jax_device

from pinfold.preflight.hardware import local_hardware
from pinfold.spec.errors import PinfoldError
from pinfold.store.cache import cache_folder
from pinfold.store.documents import Document, digest


def start_jax() -> str:
    """Returns the platform. Compiled programs are shared by all runs on this machine."""
    if not jax.config.jax_compilation_cache_dir:
        # A program compiled for one processor can crash on another that shares the home folder.
        folder = cache_folder("xla") / _processor_features()
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    found, expected = jax.default_backend(), local_hardware().platform
    if found != expected:
        raise PinfoldError(
            f"The {expected} extra is installed, but JAX found only a {found.upper()}. Check the "
            "driver, or set JAX_PLATFORMS=cpu to train on the CPU."
        )
    return str(found)


def describe_hardware(precision: str) -> Document:
    device = jax.devices()[0]
    hardware = {"platform": device.platform, "devices": jax.device_count()}
    if device.platform == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        cpu = {"kind": _processor(), "features": _processor_features(), "cores": cores}
        return hardware | cpu | {"peak_flops": _matmul_flops()}
    peak = device_flops_for_jax_device(
        device.device_kind, "bf16" if precision == "bfloat16" else "fp32"
    )
    return hardware | {"kind": device.device_kind, "peak_flops": peak and peak * jax.device_count()}


def _processor() -> str:
    return f"{_cpu_info('model name') or platform.processor()} ({platform.machine()})"


def _processor_features() -> str:
    """Virtual machines give one name to processors whose instructions, and rounding, differ."""
    return digest([_processor(), _cpu_info("flags|Features")])[:16]


def _cpu_info(field: str) -> str:
    with contextlib.suppress(OSError):
        if match := re.search(rf"(?m)^(?:{field})\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return ""


def _matmul_flops(size: int = 1024, repeats: int = 5) -> float:
    """A CPU has no published peak, so MFU is held against its best float32 matrix product."""
    matrix = jnp.ones((size, size), jnp.float32)
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return float(round(2 * size**3 / min(seconds)))

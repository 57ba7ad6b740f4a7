"""This machine's CPU, as every engine describes and uses it."""

import contextlib
import ctypes
import platform
import re
import timeit
from collections.abc import Callable
from pathlib import Path

from pinfold.machine import usable_cores
from pinfold.store.documents import Document, digest

MATRIX_SIZE = 1024


def identity() -> Document:
    return {"kind": _name(), "features": features(), "cores": usable_cores()}


def features() -> str:
    """Virtual machines give one name to processors whose instructions, and rounding, differ."""
    return digest([_name(), _cpu_info("flags|Features")])[:16]


def peak_flops(multiply: Callable[[], object]) -> float:
    """A CPU has no published peak, so MFU is held against its best float32 matrix product."""
    return float(round(2 * MATRIX_SIZE**3 / min(timeit.repeat(multiply, number=1, repeat=5))))


def keep_freed_memory() -> None:
    """glibc hands a step's buffers back to the kernel, which then clears them anew for the next."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    if platform.libc_ver()[0] == "glibc":
        for option, value in {trim_threshold: 2**31 - 1, mmap_max: 0, arena_max: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


def _name() -> str:
    return f"{_cpu_info('model name') or platform.processor()} ({platform.machine()})"


def _cpu_info(field: str) -> str:
    with contextlib.suppress(OSError):
        if match := re.search(rf"(?m)^(?:{field})\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return ""

"""This machine's CPU, as every engine describes and uses it."""

import contextlib
import ctypes
import platform
import re
import timeit
from collections.abc import Callable
from pathlib import Path

from pinfold.machine import usable_cores
from pinfold.store.cache import cache_folder
from pinfold.store.documents import digest
from pinfold.store.location import Location
from pinfold.store.records import HardwareFacts

MATRIX_SIZE = 1024


def identity() -> HardwareFacts:
    return {"kind": _name(), "features": features(), "cores": usable_cores()}


def features() -> str:
    """Return a hash of the CPU's name and instruction set.

    Virtual machines give one name to processors whose instructions, and rounding, differ.
    """
    return digest([_name(), _cpu_info("flags|Features")])[:16]


def peak_flops(library: str, multiply: Callable[[], object]) -> float:
    """Return the best rate of a float32 matrix product so far, since a CPU has no published peak.

    Earlier runs' timings count too, because other work may share the cores while this one is taken.
    `library` names what multiplies, with its number of threads.
    """
    best = float(round(2 * MATRIX_SIZE**3 / min(timeit.repeat(multiply, number=1, repeat=5))))
    memo = Location.parse(cache_folder("hashes") / digest(["peak", library, identity()]))
    with contextlib.suppress(OSError, ValueError):
        best = max(best, float(memo.read()))
    with contextlib.suppress(OSError):
        memo.write(str(best).encode())
    return best


def keep_freed_memory() -> None:
    """Stop glibc from returning a step's buffers to the kernel, which clears them at each step."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    if platform.libc_ver()[0] == "glibc":
        for option, value in {trim_threshold: 2**31 - 1, mmap_max: 0, arena_max: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """Give the heap's free pages back to the kernel, whatever `keep_freed_memory` has set."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _name() -> str:
    return f"{_cpu_info('model name') or platform.processor()} ({platform.machine()})"


def _cpu_info(field: str) -> str:
    with contextlib.suppress(OSError):
        if match := re.search(rf"(?m)^(?:{field})\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return ""

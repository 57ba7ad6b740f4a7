"""Accelerators by name, with their makers' figures."""

import re
from dataclasses import dataclass
from typing import Literal

from pinfold.spec.errors import InputError, brief, list_choices

Platform = Literal["cpu", "gpu", "tpu"]

# GiB of memory, and dense bfloat16 TFLOP/s.
_GPUS = {
    "A10": (22.4, 125),
    "A100-40GB": (40.0, 312),
    "A100-80GB": (80.0, 312),
    "B200": (179.0, 2250),
    "GH200": (95.5, 989),
    "H100": (79.6, 989),
    "H200": (140.4, 989),
    "L4": (22.4, 121),
    "L40S": (44.9, 362),
}
# GiB of memory, dense bfloat16 TFLOP/s, how many a chip counts for in a slice's name, and the most
# chips that a single VM has.
_TPUS = {
    "v4": (30.75, 275, 2, 4),
    "v5litepod": (15.75, 197, 1, 8),
    "v5p": (95.0, 459, 2, 4),
    "v6e": (31.25, 918, 1, 8),
}
_CHIPS_OF_A_POD_VM = 4


@dataclass(frozen=True)
class Accelerator:
    platform: Platform
    kind: str
    """The name that schedulers use, such as `H100` or `v5p-8`."""
    per_node: int
    memory_gib: float
    peak_flops: float | None
    nodes: int | None = None
    """The number of hosts, which only a TPU slice fixes."""

    @classmethod
    def parse(cls, text: str, memory_gib: float | None = None) -> "Accelerator":
        """Parse a name such as `H100:8` (eight GPUs a node) or `v5p-8` (a TPU slice).

        A GPU that is not listed here needs `memory_gib`.
        """
        tpu = re.fullmatch(r"(\w+)-([1-9]\d{0,4})", text.lower(), re.ASCII)
        if tpu and tpu[1] in _TPUS:
            memory, teraflops, counts_for, one_vm = _TPUS[tpu[1]]
            chips, rest = divmod(int(tpu[2]), counts_for)
            per_node = chips if chips <= one_vm else _CHIPS_OF_A_POD_VM
            if rest or chips % per_node:
                raise InputError(f"There is no TPU slice {text}. Try {tpu[1]}-8 or {tpu[1]}-32.")
            size = memory_gib or memory
            return cls("tpu", tpu[0], per_node, size, teraflops * 1e12, chips // per_node)
        gpu = re.fullmatch(r"(\w[\w-]*)(?::([1-9]\d?))?", text, re.ASCII)
        if gpu and (known := _GPUS.get(gpu[1].upper())):
            size = memory_gib or known[0]
            return cls("gpu", gpu[1].upper(), int(gpu[2] or 1), size, known[1] * 1e12)
        if gpu and memory_gib:
            return cls("gpu", gpu[1], int(gpu[2] or 1), memory_gib, None)
        names = [*(f"{name}:8" for name in _GPUS), *(f"{name}-8" for name in _TPUS)]
        alike = [name for name in names if gpu and name.startswith(f"{gpu[1].upper()}-")]
        raise InputError(
            f"There is no accelerator {brief(text)}. {list_choices(text, alike or names)} The "
            "number may differ. For another GPU, give device_memory_gib in the profile."
        )


def peak_flops_of(name: str) -> float | None:
    """Return the peak bfloat16 FLOP/s for a GPU's driver name, such as `NVIDIA H100 80GB HBM3`."""
    words = re.split(r"[\s-]", name.upper())
    return next((gpu[1] * 1e12 for kind, gpu in _GPUS.items() if kind.split("-")[0] in words), None)

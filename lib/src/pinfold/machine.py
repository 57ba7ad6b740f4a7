"""What this machine has: its installed packages and its GPUs."""

import json
import os
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import Distribution


CPU_COMPILER = "clang++" if sys.platform == "darwin" else "g++"
"""The compiler that `torch.compile` calls for a CPU, unless `CXX` names another."""
TUNED_HEAP = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
}
"""The settings of glibc for a process that trains on a CPU. They are read as it starts.

The heap gets huge pages, and no cache of small freed chunks. Aligning a tensor leaves such chunks
on both sides of it, and while they are cached, freed tensors cannot merge and the heap grows.
"""


def canonical_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed_versions() -> dict[str, str]:
    """Return the version of each package that an import would find.

    It reads the names of the metadata folders, which is far quicker than reading their files.
    """
    versions: dict[str, str] = {}
    for entry in filter(os.path.isdir, sys.path):
        for package, version, _ in distributions_in(entry):
            versions.setdefault(package, version)
    return versions


def distributions_in(folder: str | os.PathLike[str]) -> Iterator[tuple[str, str, str]]:
    """Yield each installed package's name, version and metadata folder's name."""
    for name in os.listdir(folder):
        if name.endswith(".dist-info"):
            package, _, version = name.removesuffix(".dist-info").rpartition("-")
            yield canonical_name(package), version, name


def source_folder_of(package: "Distribution") -> str | None:
    """Return the folder that a package was installed from, if it came from one."""
    import urllib.parse

    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if "dir_info" not in origin:
        return None
    return urllib.parse.unquote(urllib.parse.urlsplit(str(origin["url"])).path)


def gpu_memories() -> list[str]:
    """Return each NVIDIA GPU's MiB as its driver prints it, or nothing if no driver answers."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
        return output.stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def process_peak_gib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30

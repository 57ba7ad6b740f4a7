"""What this machine has: its installed packages and its GPUs."""

import os
import re
import subprocess
import sys


def canonical_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed_versions() -> dict[str, str]:
    """What an import would find. Folder names are far quicker to read than metadata files."""
    versions: dict[str, str] = {}
    for entry in filter(os.path.isdir, sys.path):
        for name in os.listdir(entry):
            if name.endswith(".dist-info"):
                package, _, version = name.removesuffix(".dist-info").rpartition("-")
                versions.setdefault(canonical_name(package), version)
    return versions


def gpu_memories() -> list[str]:
    """MiB of each NVIDIA GPU, as its driver words it; none if no driver answers."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
        return output.stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []

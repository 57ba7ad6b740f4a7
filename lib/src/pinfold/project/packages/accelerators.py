"""Choosing this machine's accelerator, and installing its locked packages.

The packages are in no extra, because uv would then resolve them on every machine. So `--extra gpu`
installs nothing by itself, and this module reads it as a request for that accelerator.
"""

import functools
import itertools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import psutil

from pinfold.machine import gpu_memories
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.cache import PackageCache
from pinfold.project.packages.installing import cached_links
from pinfold.project.packages.verifying import ProjectEnvironment
from pinfold.project.project import ACCELERATORS, Project
from pinfold.spec.errors import InputError, PinfoldError

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_TPUS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083")
"""The PCI device ids by which JAX recognizes TPUs, from v3 on."""
_ON_THE_CPU = "To train on the CPU, set JAX_PLATFORMS=cpu."
_log = logging.getLogger(__name__)


@functools.cache
def is_present(accelerator: str) -> bool:
    if accelerator == "gpu":
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return not is_hidden and (bool(gpu_memories()) or os.path.exists("/dev/nvidia0"))
    return any(
        vendor.read_text().strip() == _GOOGLE
        and vendor.with_name("device").read_text().strip() in _TPUS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def asked_for() -> list[str]:
    """Return the accelerators among the extras of the `uv run` that started this process."""
    try:
        commands = (parent.cmdline() for parent in psutil.Process().parents())
        return extras_in(next((c for c in commands if c and Path(c[0]).name == "uv"), []))
    except psutil.Error:  # Another user's process, or one that has just ended.
        return []


def extras_in(command: Sequence[str]) -> list[str]:
    def is_uvs_own(word: str) -> bool:
        return not re.fullmatch(r".*\.py|pinfold", word)

    options = " ".join(itertools.takewhile(is_uvs_own, command))
    if "--all-extras" in options.split():
        return [name for name in ACCELERATORS if is_present(name)] or list(ACCELERATORS)
    named = ",".join(re.findall(r"--extra[= ](\S+)", options)).lower().split(",")
    return [name for name in ACCELERATORS if name in named]


def accelerator_here(project: Project, lock: Lock) -> str | None:
    """Return the accelerator that a worker here will use. Raise if a requested one is absent."""
    asked = asked_for()
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        if asked:
            _log.warning("warning: JAX_PLATFORMS=cpu overrules --extra %s.", asked[0])
        return None
    for name in itertools.filterfalse(is_present, asked):
        packages = ", ".join(p.pin for p in lock.packages if p.extra == name)
        raise InputError(
            f"--extra {name} asks for a {name.upper()}, but this machine shows none"
            + (f", so these were not installed: {packages}" if packages else "")
            + ". Check its driver, or leave the option out to train on the CPU."
        )
    return next(filter(is_present, asked or project.accelerators), None)


def require_locked(project: Project, lock: Lock, name: str) -> None:
    if not any(package.extra == name for package in lock.packages):
        wanted = ", ".join(project.accelerators.get(name, ["its packages"]))
        raise InputError(
            f"{project.name} cannot use a {name.upper()}: its lock lacks {wanted}. With that under "
            "[tool.pinfold.accelerators], run `uv run pinfold lock` where the index has it. "
            + _ON_THE_CPU
        )


def install_accelerator(
    project: Project, lock: Lock, name: str, caches: Sequence[PackageCache] = ()
) -> None:
    """Install an accelerator's packages into the project's environment, beside uv's."""
    require_locked(project, lock, name)
    packages = [package for package in lock.needed_here(name) if package.extra == name]
    environment = ProjectEnvironment(project, lock)
    if not environment.is_in_use or not (missing := environment.lacks(packages)):
        return
    _log.info("Installing %d package(s) for the %s, once", len(missing), name.upper())
    if why := environment.add(missing, cached_links(missing, caches)):
        raise PinfoldError(
            f"The {name.upper()} needs {', '.join(package.pin for package in missing)}, which "
            f"could not be installed: {why}\nBring them with `pinfold packages pull --accelerator "
            f"{name}`. {_ON_THE_CPU}"
        )

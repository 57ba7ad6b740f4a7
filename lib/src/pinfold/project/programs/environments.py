"""An experiment's second environments, each with its own lock file and perhaps its own Python."""

import sys
from pathlib import Path

from pinfold.project.locks.entries import LockedEnvironment
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.installing import environment_with
from pinfold.project.programs.conda import Conda
from pinfold.project.project import Project, lock_file_of, read_text
from pinfold.spec.errors import InputError

_FOR_THE_RUNNER = ("psutil>=7,<8",)
"""The packages that the harness imports in a function's process."""


def read_lock_of(folder: Path, name: str) -> Lock:
    file = folder / lock_file_of(name)
    return Lock.parse(read_text(file), str(file))


def checked_lock_of(folder: Path, name: str, entry: LockedEnvironment) -> Lock:
    """Return an environment's lock, if it is the one that the experiment's own lock names."""
    file = folder / lock_file_of(name)
    if not file.exists() or (lock := read_lock_of(folder, name)).sha256 != entry["sha256"]:
        raise InputError(
            f"{file} is missing, or is not what `pinfold lock` wrote. Restore it with git, or run "
            "`uv run pinfold lock`."
        )
    return lock


def python_version_of(entry: LockedEnvironment) -> str:
    """Return an environment's version of Python, as `3.11`."""
    version = entry["python"]["version"].split(".") if entry["python"] else sys.version_info
    return "{}.{}".format(*version)


def project_of(experiment: Project, name: str, entry: LockedEnvironment) -> Project:
    """Return an environment as a project of its own, with the experiment's indexes."""
    import tomlkit

    settings = experiment.setting("tool", "uv") or {}
    shared = {k: value for k, value in settings.items() if "index" in k or k == "environments"}
    project = {
        "name": f"environment-{name}".rstrip("_.-"),
        "version": "0",
        "requires-python": f"=={python_version_of(entry)}.*",
        "dependencies": [*entry["dependencies"], *_FOR_THE_RUNNER],
    }
    return experiment.with_text(tomlkit.dumps({"project": project, "tool": {"uv": shared}}))


def python_of(conda: Conda, name: str, lock: Lock) -> Path:
    """Return an environment's Python, and install the environment on first use."""
    python, base = conda.lock.entries["environments"][name]["python"], sys.executable
    if python:
        base = str(conda.prefix_of(f"the Python of {name}", python) / "bin/python")
    return environment_with(lock.needed_here(), conda.caches, conda.near, conda.uv_settings, base)

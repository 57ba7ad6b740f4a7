"""Running git and uv."""

import os
import shutil
import subprocess
from pathlib import Path

from pinfold.spec.errors import InputError


def git(folder: Path, *arguments: str) -> str | None:
    """Git's output, or None if it failed or is missing: a ZIP download has no history to ask."""
    try:
        result = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout.rstrip("\n")


def uv(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run uv in a folder, unaffected by the project that we were started from."""
    program = os.environ.get("UV") or shutil.which("uv")
    if not program:
        raise InputError("This needs uv, which is not on the PATH. See docs.astral.sh/uv.")
    inherited = ("VIRTUAL_ENV", "UV_PROJECT", "UV_PROJECT_ENVIRONMENT", "UV_FROZEN", "UV_LOCKED")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    return subprocess.run(
        [program, "--color=never", *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )

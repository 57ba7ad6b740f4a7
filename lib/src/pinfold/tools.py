"""Running git and uv."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from pinfold.spec.errors import InputError, PinfoldError


def git(folder: Path, *arguments: str, given: str = "") -> str | None:
    """Return git's output, or None if git fails or is missing, as in a ZIP download."""
    try:
        result = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            input=given,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout.rstrip("\n")


def uv(
    folder: Path,
    *arguments: str,
    show_progress: bool = False,
    variables: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run uv in a folder, unaffected by the project that we were started from."""
    program = shutil.which(os.environ.get("UV") or "uv") or shutil.which("uv")
    if not program:
        raise InputError("This needs uv, which is not on the PATH. See docs.astral.sh/uv.")
    inherited = ("VIRTUAL_ENV", "UV_PROJECT", "UV_PROJECT_ENVIRONMENT", "UV_FROZEN", "UV_LOCKED")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    environment |= variables or {}
    return run_program([program, "--color=never", *arguments], folder, environment, show_progress)


def run_program(
    command: list[str], folder: Path, environment: dict[str, str] | None, show_progress: bool
) -> subprocess.CompletedProcess[str]:
    """Run a program and capture its output. `show_progress` lets its standard error through."""
    return subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=None if show_progress else subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        check=False,
    )


def uv_reason(stderr: str) -> str:
    """Return uv's error on one line, without its progress and its hints."""
    error = stderr[max(0, stderr.find("error:")) :].partition("\nhint:")[0]
    reason = re.sub(r"^error: (No solution found[^\n]*\n\s*cause:)?", "", error)
    return " ".join(reason.split())[:600]


def uv_or_fail(folder: Path, purpose: str, *arguments: str) -> str:
    result = uv(folder, *arguments)
    if result.returncode:
        raise PinfoldError(f"uv could not {purpose}:\n{result.stderr.strip()}")
    return result.stdout

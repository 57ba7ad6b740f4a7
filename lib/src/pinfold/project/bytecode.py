"""Keeping the bytecode of what is imported."""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path


def keep_bytecode() -> None:
    """Let this process and its children cache bytecode.

    Many container images turn that off, which triples the time of each import of Levanter. uv's
    `compile-bytecode` would take a minute in a new environment, and a second at each `uv run`.
    """
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def forget_bytecode(source: Path) -> None:
    """Delete a module's cached bytecode.

    Python would take it for current after an edit of the same size, within one second.
    """
    with contextlib.suppress(OSError):
        os.remove(importlib.util.cache_from_source(str(source)))

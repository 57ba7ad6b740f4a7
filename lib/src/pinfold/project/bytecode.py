"""Keeping the bytecode of what is imported."""

import os
import sys


def keep_bytecode() -> None:
    """Here and in child processes. Many images forbid it, which triples each import of Levanter.

    uv's `compile-bytecode` would take a minute in a new environment, and a second at each `uv run`.
    """
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

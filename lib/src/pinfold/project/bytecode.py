"""Keeping the bytecode of what is imported."""

import os
import sys


def keep_bytecode() -> None:
    """Let this process and its children cache bytecode.

    Many container images turn that off, which triples the time of each import of Levanter. uv's
    `compile-bytecode` would take a minute in a new environment, and a second at each `uv run`.
    """
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

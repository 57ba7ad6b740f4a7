"""This machine's cache of tokens, file hashes and compiled programs. It is safe to delete."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("PINFOLD_CACHE") or home / "pinfold")
    return root.expanduser().absolute() / kind

"""pinfold: machine-learning experiments that stay runnable, and give the same numbers.

The public names are in `api.py`. They are imported on first use, because this module is in the id
of every node, and a function that does not use them should not depend on them.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pinfold.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # Libraries probe every module for attributes, even in a worker that cannot import `api`.
    is_public = name == "__all__" or not name.startswith("_")
    if not (is_public and importlib.util.find_spec("pinfold.api")):
        raise AttributeError(f"module 'pinfold' has no attribute {name!r}")
    return getattr(importlib.import_module("pinfold.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *getattr(importlib.import_module(__name__), "__all__", ())]

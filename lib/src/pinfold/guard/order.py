"""Making a worker deterministic: sorted folder listings, and seeded global generators."""

import functools
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_SEEDERS = {"numpy.random": "seed", "torch": "manual_seed"}
"""Maps each module to the name of the function that seeds its global generator."""


class _SortedEntries(Iterator[Any]):
    """The entries that `os.scandir` returns, sorted by name."""

    def __init__(self, entries: Any) -> None:
        with entries:
            self._entries = iter(sorted(entries, key=lambda entry: entry.name))

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_SortedEntries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


@functools.cache
def sort_listings() -> None:
    """Make `listdir`, `scandir`, and all that is built on them, list by name.

    A file system's own order depends on its type, and on the order in which files were made.
    """
    for name, arrange in (("listdir", sorted), ("scandir", _SortedEntries)):
        setattr(os, name, listing := _arranged(getattr(os, name), arrange))
        os.supports_fd.add(listing)


def _arranged(list_folder: Callable[..., Any], arrange: Callable[[Any], Any]) -> Callable[..., Any]:
    @functools.wraps(list_folder)
    def listing(path: Any = None) -> Any:
        return arrange(list_folder(path))

    return listing


class _SeedOnImport:
    """A finder that seeds a library's generator once that library has been imported."""

    seed = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _SEEDERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                execute(module)
                getattr(module, _SEEDERS[name])(self.seed)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec


_later_imports = _SeedOnImport()


def seed_generators(key: str) -> None:
    """Seed the global generators of `random`, NumPy and torch from hex digits."""
    random.seed(key)
    _later_imports.seed = int(key[:8], 16)
    for name, function in _SEEDERS.items():
        if name in sys.modules:
            getattr(sys.modules[name], function)(_later_imports.seed)
    if _later_imports not in sys.meta_path:
        sys.meta_path.insert(0, _later_imports)

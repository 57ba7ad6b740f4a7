"""Keeping a worker from importing what is outside its id, so that a narrow id is a true one."""

import csv
import importlib.metadata
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from pinfold.machine import canonical_name

FROM_THE_STORE = "pinfold"
"""The installer that a worker's copy of a lab package names. Other copies of it are hidden."""
_NAME_LINE = re.compile(r"(?m)^Name: *(\S+)")
_HOME = str(Path(__file__).parents[2])


@dataclass(frozen=True)
class ImportLimits:
    """What a process may import."""

    harness_modules: list[str] | None = None
    """The modules of the harness that stay visible. None sets no limit at all."""
    hidden_packages: list[str] = field(default_factory=list)

    def apply(self) -> None:
        """Hide every other module from this process, for the rest of its life."""
        if self.harness_modules is not None:
            _ignore_python_path()
            restrict_imports(self.harness_modules, self.hidden_packages)


class _Finder:
    """A replacement for `PathFinder`. Hidden modules look absent, even to code that only probes."""

    def __init__(self, harness_modules: Collection[str], hidden_packages: Collection[str]) -> None:
        self._harness = set(harness_modules)
        self._packages = set(hidden_packages)
        self._files: set[str] = set()
        for distribution in importlib.metadata.distributions():
            if self._is_hidden(distribution, _name_of(distribution)):
                root = str(distribution.locate_file("")) + os.sep
                rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
                self._files.update(root + row[0] for row in rows if row)
        # An editable install is on the search path through a .pth file, and lists no modules.
        linking = [Path(file) for file in self._files if file.endswith(".pth")]
        self.editable_folders = {
            line for file in linking if file.exists() for line in file.read_text().splitlines()
        }

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith("pinfold.") and name not in self._harness:
            return None
        spec = PathFinder.find_spec(name, path, target)
        return None if spec and spec.origin in self._files else spec

    def find_distributions(self, *arguments: Any) -> Iterator[importlib.metadata.Distribution]:
        wanted = getattr(arguments[0], "name", None) if arguments else None
        for distribution in PathFinder.find_distributions(*arguments):
            if not self._is_hidden(distribution, wanted or _name_of(distribution)):
                yield distribution

    def _is_hidden(self, distribution: importlib.metadata.Distribution, name: str | None) -> bool:
        is_named = canonical_name(name or "") in self._packages
        return is_named and distribution.read_text("INSTALLER") != FROM_THE_STORE

    def invalidate_caches(self) -> None:
        PathFinder.invalidate_caches()


def _name_of(distribution: importlib.metadata.Distribution) -> str | None:
    """Return a package's name. `Distribution.name` would first parse its whole description."""
    line = _NAME_LINE.search(distribution.read_text("METADATA") or "")
    return line[1] if line else distribution.name


def restrict_imports(harness_modules: Collection[str], hidden_packages: Collection[str]) -> None:
    """Hide these packages, and all of the harness but these modules."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return  # The fork server has already hidden the same modules.
    finder = _Finder(harness_modules, hidden_packages)
    sys.path[:] = [folder for folder in sys.path if folder not in finder.editable_folders]
    sys.meta_path[:] = [
        finder if existing is PathFinder else existing for existing in sys.meta_path
    ]


def _ignore_python_path() -> None:
    """Take the folders of PYTHONPATH off the search path, since they are in no id."""
    added = {
        os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    }
    sys.path[:] = [
        folder for folder in sys.path if folder == _HOME or os.path.abspath(folder) not in added
    ]

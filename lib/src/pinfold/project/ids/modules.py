"""The experiment's own modules. Those that a node's code imports count in its id."""

import ast
import functools
from pathlib import Path

from pinfold.project.pins import harness
from pinfold.project.project import LOCK, MANIFEST, lock_file_of
from pinfold.spec import python_source
from pinfold.spec.components import is_built_in, module_of
from pinfold.spec.errors import InputError


class Modules:
    """An experiment's source files, read once so that an edit during a launch has no effect."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tree = functools.cache(
            lambda name: python_source.parse(self.files[name], folder / name)
        )

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """The modules, the manifest and the locks, by name."""
        paths = [self._folder / MANIFEST, self._folder / LOCK, *self._folder.glob("*.py")]
        paths += self._folder.glob(lock_file_of("*"))
        return {file.name: file.read_bytes() for file in sorted(paths) if file.is_file()}

    def tree_of(self, component: str) -> ast.Module:
        """Return the syntax tree of a component's module, which may be the harness's."""
        name = module_of(component)
        if not is_built_in(component):
            return self.imported_by(name)[f"{name}.py"]
        if (file := f"{name.replace('.', '/')}.py") not in harness.files_of():
            raise InputError(f"This harness has no module {name}.")
        return python_source.parse(harness.files_of()[file], file)

    def imported_by(self, first: str) -> dict[str, ast.Module]:
        """Parse a module and the local modules that it imports. A worker gets only these files."""
        if is_built_in(first):
            return {}
        if f"{first}.py" not in self.files:
            raise InputError(f"There is no {first}.py in {self._folder}.")
        trees: dict[str, ast.Module] = {}
        waiting = [first]
        while waiting:
            name = waiting.pop()
            if name == "launch":
                through = f" One of these does: {', '.join(trees)}." if trees else ""
                raise InputError(
                    "A task or a function cannot be in launch.py or import it, since then every "
                    f"edit there would start it anew.{through} Move what it needs into a module of "
                    "its own."
                )
            if (file := f"{name}.py") in self.files and file not in trees:
                trees[file] = self._tree(file)
                waiting += (
                    imported.partition(".")[0]
                    for imported in python_source.imported_names(trees[file])
                )
                waiting += python_source.names_imported_by_call(trees[file])
            elif file not in self.files and any((self._folder / name).glob("*.py")):
                raise InputError(
                    f"{first}.py imports the folder {name}/, which would not reach the worker. "
                    "Put its modules beside launch.py, or lock it as a dependency."
                )
        return dict(sorted(trees.items()))

"""What the Python files of a benchmark's task import and download, found without running them.

Importing them would not do: humaneval's module runs a downloaded metric, and the first missing
package would hide the others.
"""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pinfold.spec import python_source

_DOWNLOADS = {
    "evaluate.load",
    "huggingface_hub.hf_hub_download",
    "huggingface_hub.snapshot_download",
    "requests.get",
    "transformers.AutoModel.from_pretrained",
    "transformers.AutoTokenizer.from_pretrained",
    "transformers.pipeline",
    "urllib.request.urlopen",
    "urllib.request.urlretrieve",
}
_BUILT_IN = "lm_eval.tasks."
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass
class TaskCode:
    """The needs of the functions that tasks name, and of all that those functions can call."""

    built_in: Path
    """The folder of lm-evaluation-harness's own tasks."""
    required: set[str] = field(default_factory=set)
    """The top-level modules without which this code fails."""
    imported: set[str] = field(default_factory=set)
    """The top-level modules that this code imports anywhere, required or not."""
    nltk_data: set[str] = field(default_factory=set)
    downloads: set[str] = field(default_factory=set)
    """The calls that download anything else, as they are written."""
    data_sets: set[str] = field(default_factory=set)
    """The data sets on the hub that are named by tasks written as classes."""
    _seen: set[tuple[Path, str | None]] = field(default_factory=set)

    def add(self, file: Path, name: str | None = None) -> None:
        """Follow a module's top level and its function or class `name`, or all of them."""
        if (file, name) in self._seen:
            return
        self._seen.add((file, name))
        tree = python_source.parse(file.read_bytes(), file)
        self.imported |= {
            module.partition(".")[0]
            for module in python_source.imported_names(tree)
            if not self._file_of(module, file)
        } - sys.stdlib_module_names
        defined = {node.name: node for node in tree.body if isinstance(node, _Definition)}
        waiting: list[ast.AST] = [node for node in tree.body if not isinstance(node, _Definition)]
        waiting += [
            defined.pop(defined_name)
            for defined_name in list(defined)
            if name in (defined_name, None)
        ]
        aliases = dict(_aliases(tree))
        while waiting:
            for node in _certain_parts(waiting.pop()):
                if isinstance(node, ast.Name) and node.id in defined:
                    waiting.append(defined.pop(node.id))
                elif isinstance(node, ast.Import | ast.ImportFrom):
                    self._add_import(node, file)
                elif (
                    isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "DATASET_PATH"
                ):
                    self.data_sets |= set(_literals([node.value]))
                elif isinstance(node, ast.Call):
                    self._add_call(node, aliases)

    def _add_import(self, node: ast.Import | ast.ImportFrom, importer: Path) -> None:
        for module in python_source.imported_names(ast.Module([node], [])):
            if file := self._file_of(module, importer):
                self.add(file)
            elif not self._file_of(module.rpartition(".")[0], importer):
                self.required |= {module.partition(".")[0]} - sys.stdlib_module_names

    def _add_call(self, call: ast.Call, aliases: dict[str, str]) -> None:
        first, dot, rest = ast.unparse(call.func).partition(".")
        function = aliases.get(first, first) + dot + rest
        if function in _DOWNLOADS:
            self.downloads.add(f"{function}({', '.join(map(ast.unparse, call.args[:1]))})")
        elif function == "nltk.download":
            self.nltk_data |= set(_literals(call.args[:1]))

    def _file_of(self, module: str, importer: Path) -> Path | None:
        """Return the file of a module that belongs to the tasks, and not to a package."""
        folder = self.built_in if module.startswith(_BUILT_IN) else importer.parent
        file = folder / f"{module.removeprefix(_BUILT_IN).replace('.', '/')}.py"
        return file if file.is_file() and file != importer else None


def _literals(nodes: list[ast.expr]) -> Iterator[str]:
    return (n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))


def _aliases(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Yield each imported name with the full name of what it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname, alias.name) for alias in node.names if alias.asname)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def _certain_parts(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a statement, skipping code for type checkers or scripts, and optional imports."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and _never_holds(ast.unparse(node.test)):
        children = list(node.orelse)
    elif isinstance(node, ast.Try) and not _raises_again(node):
        children = [part for part in children if not isinstance(part, ast.Import | ast.ImportFrom)]
    for child in children:
        yield from _certain_parts(child)


def _never_holds(condition: str) -> bool:
    return condition.endswith("TYPE_CHECKING") or condition == "__name__ == '__main__'"


def _raises_again(statement: ast.Try) -> bool:
    parts = (part for handler in statement.handlers for part in ast.walk(handler))
    return not statement.handlers or any(isinstance(part, ast.Raise) for part in parts)

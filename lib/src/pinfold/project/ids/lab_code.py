"""The part of the lab's own packages that a node's code can import."""

import ast
import functools
import hashlib
import importlib.util
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TypedDict

from pinfold.project.lab.wheels import SOURCE_FILE, Wheel, is_program, unpacked
from pinfold.spec import python_source
from pinfold.spec.lab_files import EXTENSION_SUFFIX, name_in_id
from pinfold.store.cache import remembered_document
from pinfold.store.documents import digest

_FINDING_MODULES = {
    *("import_module", "__import__", "resolve_name"),
    *("iter_modules", "walk_packages", "entry_points"),
}
_OWN_FOLDER = {"__file__", "__path__", "resources", "files"}
_LISTING = {"glob", "rglob", "iterdir", "listdir", "scandir", "walk"}
_ONLY_FOR_COMPILERS = (".c", ".cc", ".cpp", ".h", ".hpp", ".pyx", ".pxd")
_NOT_BUILT = re.compile(r"(tests?|docs?)/|.*\.(md|rst)$")
_DOTTED_NAME = re.compile(r"[A-Za-z_][\w.]{0,200}(?=:|$)")


class LabCode(TypedDict):
    packages: list[str]
    """The names of the lab packages that are reached."""
    files: dict[str, str]
    """The fingerprint of each file in the id, by `name_in_id`. A worker gets only these files."""
    imported: list[str]
    """All the dotted names that those files import."""
    quoted: list[str]
    required: list[str]
    """The dependencies of the packages whose extensions are reached, which may import any."""


class LabModules:
    """The modules of an experiment's lab packages."""

    def __init__(self, wheels: Mapping[str, Wheel], builders: Mapping[str, list[str]]) -> None:
        """`builders` has the exact versions of what builds each package."""
        self.wheels, self._builders = wheels, dict(builders)
        self._paths: dict[str, list[tuple[str, str]]] = {}
        """The files of each module, each with the name of its package, by dotted name."""
        for package, wheel in wheels.items():
            for path in wheel.files:
                if module := _module_at(path):
                    self._paths.setdefault(module, []).append((package, path))

    def reached_from(self, files: Mapping[str, bytes], harness: str) -> LabCode:
        """Return what these modules of the experiment can reach, under this harness's digest."""
        if not (self.wheels and files):
            return LabCode(packages=[], files={}, imported=[], quoted=[], required=[])
        key = ["lab", self._content, self._builders, _hash(b"\0".join(files.values())), harness]
        return remembered_document(key, lambda: self._reach(files))

    @functools.cached_property
    def _content(self) -> list[str]:
        return [
            f"{path} {_hash(content)}"
            for wheel in self.wheels.values()
            for path, content in wheel.files.items()
        ]

    def _reach(self, files: Mapping[str, bytes]) -> LabCode:
        waiting = [("", python_source.parse(source, name)) for name, source in files.items()]
        reached: dict[str, str] = {}
        imported, quoted, required = set[str](), set[str](), set[str]()
        while waiting:
            parent, tree = waiting.pop()
            imported |= set(python_source.imported_names(tree := _made_absolute(tree, parent)))
            quoted |= set(python_source.quoted_names(tree))
            for module in self._named_in(tree, is_in_lab=bool(parent)):
                for package, path in self._paths.get(module, ()):
                    if path not in reached and path.endswith(".py"):
                        inner = python_source.parse(self.wheels[package].files[path], path)
                        waiting.append((path.rpartition("/")[0].replace("/", "."), inner))
                    elif path not in reached:
                        waiting.append(("", self._imports_of_extensions(self.wheels[package])))
                        required |= set(self.wheels[package].requirements)
                    reached[path] = package
        sources = {p: self.wheels[reached[p]].files[p] for p in reached if p.endswith(".py")}
        # The experiment's modules are given too, since they may read the lab's docstrings.
        fingerprints = python_source.fingerprints({**files, **sources})
        in_id = {path: fingerprints[path] for path in sources}
        for package in set(reached.values()):
            wheel, reads_metadata = self.wheels[package], "importlib.metadata" in imported
            in_id |= _other_files(wheel, self._builders[package], reached, reads_metadata)
        return LabCode(
            packages=sorted(set(reached.values())),
            files=dict(sorted(in_id.items())),
            imported=sorted(imported),
            quoted=sorted(quoted),
            required=sorted(required),
        )

    def _imports_of_extensions(self, wheel: Wheel) -> ast.Module:
        """Return imports of the modules that an extension's source names near the word import."""
        sources = unpacked(source) if (source := wheel.metadata(SOURCE_FILE)) else {}
        compiled = (
            text for path, text in sources.items() if path.endswith((*_ONLY_FOR_COMPILERS, ".rs"))
        )
        lines = (line for text in compiled for line in re.findall(rb"(?i).*import.*", text))
        words = {word.decode() for line in lines for word in re.findall(rb"\w+", line)}
        named = [ast.alias(module) for module in self._paths if module.rpartition(".")[2] in words]
        return ast.Module([ast.Import(named)], [])

    def _named_in(self, tree: ast.Module, is_in_lab: bool) -> Iterator[str]:
        """Yield the modules that a module may import, with the packages that hold them.

        A dotted name in quotes counts, as in `python -m labkit.cli`. So do all modules, if the
        name of one is computed, or if a module of the lab looks for them among its own files.
        """
        nodes = list(ast.walk(tree))
        if any(map(_computes_an_import, nodes)) or (is_in_lab and _looks_for_modules(nodes)):
            yield from self._paths
        texts = (n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
        names = [match[0] for match in map(_DOTTED_NAME.match, texts) if match]
        names += [f"{name}.__main__" for name in names]
        for name in [*python_source.imported_names(tree), *names]:
            parts = name.split(".")
            yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))
            if parts[-1] == "*":  # A package's `__all__` may name its modules.
                yield from (m for m in self._paths if m.rpartition(".")[0] == name[:-2])


def _module_at(path: str) -> str | None:
    name = name_in_id(path)
    if not name.endswith((".py", EXTENSION_SUFFIX)):
        return None
    parts = name.rpartition(".")[0].removesuffix("/__init__").split("/")
    return ".".join(parts) if all(map(str.isidentifier, parts)) else None


def _made_absolute(tree: ast.Module, parent: str) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level and parent.count(".") >= node.level - 1:
            relative = "." * node.level + (node.module or "")
            node.module = importlib.util.resolve_name(relative, parent) if parent else None
    return tree


def _computes_an_import(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    if getattr(node.func, "id", getattr(node.func, "attr", None)) not in _FINDING_MODULES:
        return False
    first = node.args[0] if node.args else None
    return not isinstance(first, ast.Constant) or str(first.value).startswith(".")


def _looks_for_modules(nodes: list[ast.AST]) -> bool:
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    texts = (str(node.value) for node in nodes if isinstance(node, ast.Constant))
    return bool(names & _OWN_FOLDER and (names & _LISTING or any(t.endswith(".py") for t in texts)))


def _other_files(
    wheel: Wheel, builders: list[str], reached: Collection[str], reads_metadata: bool
) -> dict[str, str]:
    """Return the fingerprints of a package's data files, and of the extensions that are reached.

    Machine code counts by its source and its builders, so that every platform gives the same id.
    """
    source, fingerprints = wheel.metadata(SOURCE_FILE), {}
    compiled = digest([_source_hashes(wheel, source), builders])[:16] if source else None
    for path, content in wheel.files.items():
        if path.startswith(wheel.metadata_folder):
            if reads_metadata and path.endswith("/METADATA"):
                fingerprints[path] = _hash(b"")  # Its path holds the version.
            elif reads_metadata and path.endswith("/entry_points.txt"):
                fingerprints[path] = _hash(content)
        elif path.endswith(".pyi") or (compiled and path.endswith(_ONLY_FOR_COMPILERS)):
            continue
        elif not _module_at(path) or (path in reached and not path.endswith(".py")):
            is_machine_code = is_program(content) and not content.startswith(b"#!")
            fingerprints[name_in_id(path)] = (is_machine_code and compiled) or _hash(content)
    return fingerprints


def _source_hashes(wheel: Wheel, source: bytes) -> dict[str, str]:
    """Return the hashes of the files that a package's machine code may have been compiled from."""
    modules = tuple(f"/{path}" for path in wheel.files if path.endswith(".py"))
    return {
        path: _hash(content)
        for path, content in unpacked(source).items()
        if not (f"/{path}".endswith(modules) or _NOT_BUILT.match(path))
    }


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

"""The code in a node's id, and the code that its worker may import beside that."""

import ast
import functools
import hashlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from pinfold.guard.imports import ImportLimits
from pinfold.project.ids.lab_code import LabModules
from pinfold.project.ids.modules import Modules
from pinfold.project.ids.packages import PackageFinder
from pinfold.project.locks.lock import Lock
from pinfold.project.pins import harness
from pinfold.project.project import ACCELERATORS
from pinfold.spec import python_source
from pinfold.spec.components import is_built_in, module_of
from pinfold.store.cache import remembered_document
from pinfold.store.documents import Document, digest

_EVERY_WORKER = (
    "pinfold.worker.__main__",
    "pinfold.worker.redact",
)
_GUARD_STARTUP = "pinfold.guard.startup.sitecustomize"
_ONLY_RECORDED = re.compile(r"pinfold\.(store(?!\.documents)|worker|project)\b")
"""The modules that only claim, move or log checked bytes.

`store.documents` is not among them, because it makes the seeds of maps.
"""


@dataclass(frozen=True)
class Code:
    """The entry points of a node's code. Each is a module, or a `MODULE:NAME` in one."""

    computing: tuple[str, ...]
    """The code that computes the node's output, whether the experiment's or the harness's."""
    work: str
    """The class that does the node's work in its worker."""
    includes_worker: bool = False
    """Whether the worker and the store are in the id too, as they are for a run."""
    uses_accelerator: bool = False
    uses_network: bool = False
    further_modules: tuple[str, ...] = ()
    """The modules that are imported by code that only the node's inputs name, such as a task's."""
    environment: str | None = None
    """The second environment in which the experiment's code runs, if any."""


@dataclass(frozen=True)
class Imports:
    """The modules and packages in a node's id."""

    harness: dict[str, str]
    """The fingerprint of each of the harness's modules."""
    experiment: dict[str, str]
    """The fingerprint of each of the experiment's modules, by file name."""
    lab: dict[str, str]
    """The fingerprint of each file of the lab's own packages, by its path."""
    lab_packages: list[str]
    packages: dict[str, str]
    """The version of each package."""
    hidden_packages: tuple[str, ...]
    inputs: dict[str, str]
    """The digests of the above, as they enter the id."""
    worker_limits: ImportLimits
    """What the worker may import: the code in the id, and the code that is only recorded."""

    def describe(self) -> dict[str, dict[str, str]]:
        parts = {"harness": self.harness, "experiment": self.experiment, "packages": self.packages}
        return parts | ({"lab": self.lab} if self.lab else {})


class ImportFinder:
    """Finds all that a node's code can import, by reading its source."""

    def __init__(self, modules: Modules, lock: Lock, lab: LabModules | None = None) -> None:
        self._lab = lab or LabModules({}, {})
        self._modules = modules
        self._lock = lock
        self._packages = PackageFinder(lock)
        self.find = functools.cache(self._find)

    def _find(self, code: Code) -> Imports:
        entries = list(map(module_of, code.computing))
        trees_per_entry = map(self._modules.imported_by, entries)
        trees = dict(
            sorted(
                {
                    file: tree
                    for entry_trees in trees_per_entry
                    for file, tree in entry_trees.items()
                }.items()
            )
        )
        imported = {name for tree in trees.values() for name in python_source.imported_names(tree)}
        files = {name: self._modules.files[name] for name in trees}
        lab = self._lab.reached_from(files, _harness_sources()[1])
        imported |= set(lab["imported"])
        called = {name for name in imported if name.startswith("pinfold.")}
        if any(name.partition(".")[0] == "pinfold" for name in imported):
            called.add("pinfold.api")
        computing = {*filter(is_built_in, entries), _GUARD_STARTUP}
        worker = _harness_closure({*computing, *called, *_EVERY_WORKER, module_of(code.work)})
        in_id = worker if code.includes_worker else _harness_closure(called, computing)

        lock = self._lock
        top_level_names = {name.partition(".")[0] for name in (*imported, *code.further_modules)}
        quoted = {text for tree in trees.values() for text in python_source.quoted_names(tree)}
        needed = self._packages.of_experiment(top_level_names, quoted | set(lab["quoted"]))
        needed |= set(lab["required"])
        if code.environment:
            needed = set()
        elif code.uses_accelerator:
            needed |= {package.name for package in lock.packages if package.extra in ACCELERATORS}
        # fsspec loads a file system by the scheme of a URL, which no import names.
        opens_urls = code.uses_network or "fsspec" in lock.with_all_they_need(needed)
        opens_urls = opens_urls or code.includes_worker or "pinfold.store" in in_id["modules"]
        names = lock.with_all_they_need(needed | self._packages.of_harness(in_id, opens_urls))
        visible = lock.with_all_they_need(needed | self._packages.of_harness(worker, True))

        experiment = python_source.fingerprints(files)
        inputs = {"lock": _digest_of(lock, names), "harness": digest(in_id["modules"])[:40]}
        if experiment:
            inputs["code"] = digest_of_code(experiment, lab["files"])
        # A worker takes the lab's packages from the store, so the installed ones are always hidden.
        installed = lock.versions.keys() | self._lab.wheels.keys()
        return Imports(
            in_id["modules"],
            experiment,
            lab["files"],
            lab["packages"],
            {name: lock.versions[name] for name in sorted(names)},
            () if code.environment else tuple(sorted(installed - names)),
            inputs,
            ImportLimits(list(worker["modules"]), sorted(installed - visible)),
        )


def digest_of_code(experiment: dict[str, str], lab: dict[str, str]) -> str:
    """Return the id's entry for the fingerprints of the experiment's and the lab's files."""
    return digest([experiment, lab] if lab else experiment)


def _harness_closure(whole: Collection[str], computing: Collection[str] = ()) -> Document:
    """Return the harness's `modules` that these lead to, with their fingerprints.

    From the modules in `computing`, imports of what is only recorded are not followed. The result's
    `others` are the top-level names of all else that the modules import.
    """
    sources, content = _harness_sources()

    def walk(first: Collection[str], skips: Callable[[str], object]) -> Iterator[tuple[str, str]]:
        seen, waiting = set(), list(first)
        while waiting:
            if (name := waiting.pop()) in seen or skips(name):
                continue
            seen.add(name)
            if name in sources:
                fingerprint, imported = _read_module(name)
                waiting += [*imported, name.rpartition(".")[0]]
                yield name, fingerprint
            elif name and not name.startswith("pinfold"):
                yield name.partition(".")[0], ""

    def closure() -> Document:
        fingerprints = dict([*walk(whole, lambda _: False), *walk(computing, _ONLY_RECORDED.match)])
        return {
            "modules": {
                name: fingerprints[name] for name in sorted(fingerprints) if fingerprints[name]
            },
            "others": sorted(name for name in fingerprints if not fingerprints[name]),
        }

    return remembered_document(["modules", content, sorted(whole), sorted(computing)], closure)


@functools.cache
def _harness_sources() -> tuple[dict[str, bytes], str]:
    """Return the source of each of the harness's modules, and one hash of them all."""
    sources = {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): content
        for name, content in harness.files_of().items()
        if name.endswith(".py")
    }
    content = b"\0".join([*map(str.encode, sources), *sources.values()])
    return sources, hashlib.sha256(content).hexdigest()


@functools.cache
def _read_module(name: str) -> tuple[str, list[str]]:
    """Return the fingerprint of one of the harness's modules, and the names that it imports."""
    tree = ast.parse(_harness_sources()[0][name])
    # The public functions import the launcher and the reports only when they are called.
    is_public = name in ("pinfold", "pinfold.api")
    imported = python_source.imported_names(tree, lazily_too=not is_public)
    return python_source.fingerprint(tree)[:16], list(imported)


def _digest_of(lock: Lock, names: set[str]) -> str:
    """Return the hash of these packages' lock entries.

    A marker counts only where it picks one of several versions. Otherwise an unrelated package
    could widen the marker, and so change the id.
    """
    versions = lock.versions
    entries = {
        (p.name, p.version, p.marker if versions[p.name] != p.version else "", p.hashes)
        for p in lock.packages
        if p.name in names
    }
    return digest(sorted(entries))

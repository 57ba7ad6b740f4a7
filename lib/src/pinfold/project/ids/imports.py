"""All that a node's worker can import. It is in the node's id, and nothing else of the code is."""

import ast
import functools
import hashlib
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from pinfold.machine import canonical_name, installed_versions
from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives import objective_of
from pinfold.project.ids.modules import Modules
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.platforms import PLATFORMS
from pinfold.project.pins import harness
from pinfold.project.project import ACCELERATORS, requirement_name
from pinfold.spec import python_source
from pinfold.spec.components import ENGINES, OBJECTIVES, WORK, is_built_in, module_of
from pinfold.store.cache import remembered_document
from pinfold.store.documents import Document, digest

_EVERY_WORKER = (
    "pinfold.worker.__main__",
    "pinfold.worker.redact",
    "pinfold.guard.startup.sitecustomize",
)
_STARTED_BY = {
    "train": ("pinfold.models.export.transformers_probe",),
    "build": ("pinfold.runner.__main__",),
    "map": ("pinfold.runner.__main__",),
}
"""As programs, so that no import names them."""
_EXTRA = re.compile(r"""extra\s*==\s*["']([^"']+)""")
_NOT_FOR_WORK = re.compile(r"all|complete|dev|doc|example|lint|plot|test|typ|viz")
"""Extras that are not there for a package's own use."""


@dataclass(frozen=True)
class Imports:
    harness: dict[str, str]
    """Each module's fingerprint."""
    experiment: dict[str, str]
    """The same, by file name."""
    packages: dict[str, str]
    """Each one's version."""
    hidden_packages: tuple[str, ...]
    inputs: dict[str, str]
    """The digests of these three, as they enter the id."""

    def describe(self) -> Document:
        return {"harness": self.harness, "experiment": self.experiment, "packages": self.packages}


class ImportFinder:
    def __init__(self, modules: Modules, lock: Lock) -> None:
        self._modules = modules
        self._lock = lock
        self._find = functools.cache(self._find_anew)

    def of_artifact(
        self, node: Artifact, components: Iterable[str], modules: Iterable[str] = ()
    ) -> Imports:
        """`modules` are imported by code that only the node's inputs name, such as a task's."""
        building = (WORK[node.action], *_STARTED_BY.get(node.action, ()), *components)
        return self._find(building, node.wants_accelerator, tuple(modules))

    def of(self, node: Run | Artifact) -> Imports:
        if isinstance(node, Artifact):
            return self.of_artifact(node, node.components)
        training = (WORK["train"], *_STARTED_BY["train"], ENGINES[node.engine_name])
        objective = (OBJECTIVES[node.objective_name], objective_of(node).trainer)
        return self._find((*training, *objective, *node.components), True)

    def of_tokenizing(self, run: Run) -> Imports:
        return self._find((WORK["tokenize"], OBJECTIVES[run.objective_name]), False)

    def _find_anew(
        self, components: tuple[str, ...], accelerated: bool, more: tuple[str, ...] = ()
    ) -> Imports:
        """Each is `MODULE:NAME`, of the harness or of the experiment."""
        modules = list(map(module_of, (*_EVERY_WORKER, *components)))
        first, own = set(filter(is_built_in, modules)), map(self._modules.imported_by, modules)
        trees = dict(sorted({file: tree for one in own for file, tree in one.items()}.items()))
        named = {name for tree in trees.values() for name in python_source.imported_names(tree)}
        ours = _harness_closure(first | {name for name in named if name.startswith("pinfold.")})
        theirs = {name.partition(".")[0] for name in (*named, *more)}
        quoted = {text for tree in trees.values() for text in python_source.quoted_names(tree)}
        lock = self._lock
        needed = _packages_behind(lock, set(ours["others"]), theirs, quoted)
        needed |= {p.name for p in lock.packages if accelerated and p.extra in ACCELERATORS}
        names, versions = lock.with_all_they_need(needed), lock.versions
        code = python_source.fingerprints({name: self._modules.files[name] for name in trees})
        inputs = {"lock": _digest_of(lock, names), "harness": digest(ours["modules"])[:40]}
        return Imports(
            ours["modules"],
            code,
            {name: versions[name] for name in sorted(names)},
            tuple(sorted(versions.keys() - names)),
            inputs | ({"code": digest(code)} if code else {}),
        )


def _harness_closure(first: set[str]) -> Document:
    """`modules` has each one's fingerprint, and `others` the names of what else they import."""
    sources = {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): content
        for name, content in harness.files_of().items()
        if name.endswith(".py")
    }

    def walk() -> Document:
        modules: dict[str, str] = {}
        others: set[str] = set()
        waiting = list(first)
        while waiting:
            name = waiting.pop()
            if name in sources and name not in modules:
                tree = ast.parse(sources[name])
                modules[name] = python_source.fingerprint(tree)[:16]
                # The public functions import the launcher and the reports when they are called.
                waiting += python_source.imported_names(tree, lazily_too=name != "pinfold")
                waiting.append(name.rpartition(".")[0])
            elif name and not name.startswith("pinfold"):
                others.add(name.partition(".")[0])
        return {"modules": dict(sorted(modules.items())), "others": sorted(others)}

    content = hashlib.sha256(b"\0".join(sources.values())).hexdigest()
    return remembered_document(["modules", list(sources), content, sorted(first)], walk)


def _packages_behind(lock: Lock, ours: set[str], theirs: set[str], quoted: set[str]) -> set[str]:
    """Those that code imports, and those that it may load without saying `import`.

    `ours` and `theirs` are what the harness and the experiment import. The rest is in doubt, and so
    counts: file systems, what the experiment names in quotes, and what it locks on purpose beside a
    package that can use it, such as openpyxl beside pandas.
    """
    if not lock.needs:
        return set()
    installed = installed_versions()
    here = remembered_document(["providers", sys.prefix, installed], _providers)
    requested = set(lock.requested or ())

    def providers(modules: Iterable[str]) -> set[str]:
        return {name for module in modules for name in here["modules"].get(module, ())}

    direct = providers(theirs)
    named = providers(text.partition(".")[0] for text in quoted) | set(map(canonical_name, quoted))
    optional = {name for one in direct for name in here["optional"].get(one, ())}
    # Some are not installed on every machine, and the id must not depend on the machine.
    everywhere = set.intersection(
        *({p.name for p in lock.packages if one.needs(p)} for one in PLATFORMS.values())
    )
    elsewhere = {p.name for p in lock.packages if p.extra is None} - everywhere
    usual = providers({*ours, *here["file_systems"]}) & everywhere
    return usual | direct | ((named | optional | elsewhere) & requested)


def _providers() -> Document:
    import importlib.metadata

    from fsspec.registry import known_implementations

    optional = {
        canonical_name(distribution.name): sorted(
            {
                requirement_name(text)
                for text in distribution.requires or ()
                if (extra := _EXTRA.search(text)) and not _NOT_FOR_WORK.search(extra[1])
            }
        )
        for distribution in importlib.metadata.distributions()
        if distribution.name
    }
    modules = importlib.metadata.packages_distributions()
    plugins = [point.module for point in importlib.metadata.entry_points(group="fsspec.specs")]
    classes = [entry["class"] for entry in known_implementations.values()]
    return {
        "modules": {
            name: sorted(map(canonical_name, filter(None, found)))
            for name, found in modules.items()
        },
        "optional": optional,
        "file_systems": sorted({name.partition(".")[0] for name in [*classes, *plugins]}),
    }


def _digest_of(lock: Lock, names: set[str]) -> str:
    """A marker counts only where it picks a version. Another package can widen it otherwise."""
    versions = lock.versions
    entries = {
        (p.name, p.version, p.marker if versions[p.name] != p.version else "", p.hashes)
        for p in lock.packages
        if p.name in names
    }
    return digest(sorted(entries))

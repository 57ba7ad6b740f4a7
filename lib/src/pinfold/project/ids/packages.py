"""Which of the locked packages a node's code may load."""

import functools
import re
import sys
from collections.abc import Iterable

from pinfold.machine import canonical_name, installed_versions
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.platforms import PLATFORMS
from pinfold.project.project import requirement_name
from pinfold.store.cache import remembered_document
from pinfold.store.documents import Document

_EXTRA = re.compile(r"""extra\s*==\s*["']([^"']+)""")
_NOT_FOR_WORK = re.compile(
    r"\b(all|complete|dev|devel|develop|development)\b|doc|example|lint|plot|test|typ|viz"
)
"""Extras that a package does not use at run time, such as those for its tests and docs."""


class PackageFinder:
    """Finds the locked packages behind the names that code imports, from what is installed."""

    def __init__(self, lock: Lock) -> None:
        self._lock = lock

    def of_harness(self, closure: Document, opens_urls: bool) -> set[str]:
        """Return the packages that the harness's modules import, and perhaps all file systems."""
        file_systems = self._installed["file_systems"] if opens_urls else []
        return self._providing([*closure["others"], *file_systems]) & self._on_every_platform

    def of_experiment(self, imported: set[str], quoted: set[str]) -> set[str]:
        """Return the packages that the experiment imports, and those that it may load otherwise.

        Doubtful cases count: a package that the code names in quotes, and an optional dependency
        that is locked on purpose, such as openpyxl beside pandas.
        """
        lock, optional_of = self._lock, self._installed["optional"]
        direct = self._providing(imported)
        named = self._providing(text.partition(".")[0] for text in quoted)
        named |= set(map(canonical_name, quoted))
        optional = {name for package in direct for name in optional_of.get(package, ())}
        # These may be missing here, so nobody can tell whether the code imports them.
        elsewhere = {p.name for p in lock.packages if p.extra is None} - self._on_every_platform
        requested = (named | optional | elsewhere) & set(lock.requested or ())
        # Every experiment has the harness's own dependencies, so any library may count on them.
        in_use = lock.with_all_they_need(direct) & self._on_every_platform if direct else set()
        usable = {name for package in in_use for name in optional_of.get(package, ())}
        return direct | requested | (usable & set(self._installed["of_harness"]))

    @functools.cached_property
    def _on_every_platform(self) -> set[str]:
        """The packages that every machine installs, since an id must be the same on all."""
        packages = self._lock.packages
        return set.intersection(
            *({p.name for p in packages if platform.needs(p)} for platform in PLATFORMS.values())
        )

    @functools.cached_property
    def _installed(self) -> Document:
        return remembered_document(["installed", sys.prefix, installed_versions()], _providers)

    def _providing(self, modules: Iterable[str]) -> set[str]:
        providers = self._installed["modules"]
        return {package for module in modules for package in providers.get(module, ())}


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
            name: sorted(map(canonical_name, filter(None, providers)))
            for name, providers in modules.items()
        },
        "optional": optional,
        "of_harness": [
            requirement_name(text)
            for text in importlib.metadata.requires("pinfold") or ()
            if not _EXTRA.search(text)
        ],
        "file_systems": sorted({name.partition(".")[0] for name in [*classes, *plugins]}),
    }

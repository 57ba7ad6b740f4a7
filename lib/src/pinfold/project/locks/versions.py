"""Which versions and hashes a project's Python packages get, with an index that may lack some."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pinfold.machine import canonical_name
from pinfold.project.locks.lock import Lock, Locked
from pinfold.project.locks.manifest import wheels_folder
from pinfold.project.locks.markers import are_equivalent
from pinfold.project.locks.resolving import Candidate, attempt
from pinfold.project.packages import index
from pinfold.project.packages.cache import file_hash
from pinfold.project.packages.platforms import PLATFORMS, platforms_with
from pinfold.project.project import Project
from pinfold.spec.errors import InputError, PinfoldError


class LockedPackages(NamedTuple):
    lock: Lock
    notes: list[str]
    """What the index kept from being locked."""
    lacks: dict[str, list[str]]
    """The packages of which the index has no file, by platform."""


def resolve_packages(
    project: Project, previous: Lock, held: Sequence[Locked], wanted: Sequence[Locked] = ()
) -> LockedPackages:
    """Return a lock of a project's packages.

    The `held` versions stay where they can, and the `wanted` ones are required.
    """
    resolver = _Resolver(project, list(held), list(wanted))
    notes = [resolver.add(name, previous) for name in project.accelerators]
    solution = resolver.found
    resolved = (_as_spelt_before(package, previous) for package in resolver.resolved)
    packages = {_with_hashes(project, p, solution, held) for p in resolved} | resolver.kept
    notes += [
        f"The index has no file for {platform} of {', '.join(names)}. To run there, "
        "lock those with --upgrade-package and an index that has them."
        for platform, names in _uncovered(
            project, packages - set(previous.packages), solution
        ).items()
    ]
    needs = {p.name: tuple(sorted(solution.needs[p.name])) for p in resolver.resolved}
    # uv saw only a placeholder for a kept package, so its dependencies come from the old lock.
    known = previous.needs or {}
    needs |= {p.name: known[p.name] for p in resolver.kept if p.name in known}
    lock = Lock(tuple(sorted(packages)), project.requested, needs)
    return LockedPackages(lock, list(filter(None, notes)), _uncovered(project, packages, solution))


def _as_spelt_before(package: Locked, previous: Lock) -> Locked:
    """Keep an entry's marker as it was written, so that another uv changes no lock and no id."""
    for earlier in previous.packages:
        if earlier.pin == package.pin and are_equivalent(earlier.marker, package.marker):
            return dataclasses.replace(package, marker=earlier.marker)
    return package


class _Resolver:
    """A resolver that starts with the CPU's packages, then adds one accelerator at a time."""

    def __init__(self, project: Project, held: list[Locked], wanted: list[Locked]) -> None:
        self._project = project
        self._held = held
        self._wanted = wanted
        self._accelerators: list[str] = []
        self.kept: set[Locked] = set()
        """Earlier entries of the accelerators that the index could not confirm."""
        self.found = self._attempt([], set(), may_move_lost=True)
        if self.found.failure:
            raise self._unmet(self.found.failure)

    @property
    def resolved(self) -> set[Locked]:
        assumed = {(package.name, package.extra) for package in self.kept}
        return {p for p in self.found.packages if (p.name, p.extra) not in assumed}

    def add(self, name: str, previous: Lock) -> str | None:
        """Add an accelerator's packages. Return a note if the index refuses any of them."""
        result = self._attempt([*self._accelerators, name], self.kept)
        if not result.failure:
            self.found, self._accelerators = result, [*self._accelerators, name]
            return None
        if not (why := index.refusal_in(result.failure)):
            raise self._unmet(result.failure)
        earlier = {p for p in previous.packages if p.extra == name and p.hashes and not p.from_url}
        # A package that the CPU also needs must be fully resolved, with its dependencies.
        on_a_cpu = {package.name for package in self.found.packages if package.extra is None}
        earlier = {package for package in earlier if package.name not in on_a_cpu}
        if earlier:
            result = self._attempt([*self._accelerators, name], self.kept | earlier)
        if result.failure:
            return f"The {name} packages are left out, so no {name.upper()} can be used: {why}."
        self.found, self._accelerators = result, [*self._accelerators, name]
        self.kept |= earlier
        return f"The {name} packages keep their earlier entries: {why}."

    def _attempt(
        self, accelerators: list[str], assumed: set[Locked], may_move_lost: bool = False
    ) -> Candidate:
        """Resolve, releasing held versions that uv blames until it succeeds or none is left."""
        held = self._held
        while True:
            result = attempt(self._project, [*held, *self._wanted, *assumed], accelerators, assumed)
            if not result.failure:
                self._held = held
                return result
            is_refusal = bool(index.refusal_in(result.failure))
            if "No solution found" not in result.failure and not is_refusal:
                raise PinfoldError(f"uv could not lock {self._project.name}:\n{result.failure}")
            blamed = {canonical_name(word) for word in re.findall(r"\w[\w.-]*\w", result.failure)}
            still_held = [package for package in held if package.name not in blamed]
            if still_held == held or (is_refusal and not may_move_lost):
                return result
            held = still_held

    def _unmet(self, failure: str) -> InputError:
        return InputError(f"The dependencies of {self._project.name} cannot be met:\n{failure}")


def _with_hashes(
    project: Project, package: Locked, solution: Candidate, held: Sequence[Locked]
) -> Locked:
    """Add a package's hashes. An unchanged version keeps its own, whatever the index has today."""
    earlier = [entry for entry in held if entry.pin == package.pin and entry.hashes]
    hashes = {value for entry in earlier for value in entry.hashes}
    if not earlier or not _platforms_of([package]) <= _platforms_of(earlier):
        hashes |= set(package.hashes)
        files = solution.files.get(package.pin, {})
        if None in files.values() and not package.from_url:
            hashes |= _taken_hashes(project, package, files)
    return dataclasses.replace(package, hashes=tuple(sorted(hashes)))


def _platforms_of(packages: Collection[Locked]) -> set[str]:
    return {
        name
        for name, platform in PLATFORMS.items()
        for p in packages
        if platform.needs(p, p.extra or "")
    }


def _taken_hashes(project: Project, package: Locked, names: Collection[str]) -> set[str]:
    """Compute a package's hashes, which folders of wheels and some indexes do not give."""
    pulled = [wheels_folder(project.folder) / name for name in names]
    hashes = {file_hash(file) for file in pulled if file.exists()}
    for platform in platforms_with(project.python_version).values():
        with contextlib.suppress(index.IndexUnreachableError):
            hashes |= {file.hash for file in index.list_files(project, package, platform)}
    if not hashes:
        raise PinfoldError(f"No hash of {package.pin} could be had. Lock it from an index.")
    return hashes


def _uncovered(
    project: Project, packages: Collection[Locked], solution: Candidate
) -> dict[str, list[str]]:
    """Return the packages of which the index has no file, for each platform that has any such."""
    lacking = {
        name: {
            package.name
            for package in packages
            if platform.needs(package, package.extra or "")
            and (files := solution.files.get(package.pin))
            and not platform.choose(files)
        }
        for name, platform in platforms_with(project.python_version).items()
    }
    return {platform: sorted(names) for platform, names in lacking.items() if names}

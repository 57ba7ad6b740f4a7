"""`pinfold lock`: which versions and hashes a project gets, with an index that may lack some."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.machine import canonical_name
from pinfold.project.locks.lock import Lock, Locked
from pinfold.project.locks.manifest import (
    has_generated_block,
    make_wheels_folder,
    manifest_for,
    wheels_folder,
)
from pinfold.project.locks.markers import are_equivalent
from pinfold.project.locks.resolving import Candidate, attempt
from pinfold.project.packages import index
from pinfold.project.packages.cache import file_hash
from pinfold.project.packages.platforms import PLATFORMS
from pinfold.project.pins.sourcing import prologue_advice
from pinfold.project.project import LOCK, MANIFEST, Project
from pinfold.spec.errors import InputError, PinfoldError, list_choices
from pinfold.store.location import Location


@dataclass(frozen=True)
class Resolution:
    """A project's new manifest and lock, not yet written."""

    project: Project
    manifest: str
    lock: Lock
    previous: Lock
    notes: tuple[str, ...] = ()
    """What the index kept from being locked, and what the user has yet to do."""

    @property
    def changed(self) -> bool:
        same_packages = self.lock.packages == self.previous.packages
        same_requests = self.previous.requested in (None, self.lock.requested)
        return not (same_packages and same_requests and self.manifest == self.project.text)

    @property
    def adds_needs(self) -> bool:
        """Whether the recorded dependencies changed. A lock without them is coarse, not stale."""
        return self.lock.needs != self.previous.needs

    def write(self, folder: Path) -> None:
        make_wheels_folder(folder)
        if self.lock is not self.previous:
            Location.parse(folder / LOCK).write(str(self.lock).encode())
        Location.parse(folder / MANIFEST).write(self.manifest.encode())
        # uv would prefer the versions in `uv.lock`, and trust the old pin's dependencies there.
        (folder / "uv.lock").unlink(missing_ok=True)


def keep_lock(project: Project) -> Resolution:
    """Bring only the manifest in line with the existing lock, without querying an index."""
    lock = Lock.read(project.folder)
    notes = tuple(filter(None, [prologue_advice(project)]))
    return Resolution(project, manifest_for(project, lock.packages), lock, lock, notes)


def resolve(
    project: Project,
    manifest: str | None = None,
    upgrade: Collection[str] = (),
    upgrade_all: bool = False,
    exact: Mapping[str, str] | None = None,
    previous: Lock | None = None,
) -> Resolution:
    """Lock a project, or a changed manifest for it, changing as few versions as possible.

    `exact` gives packages in `upgrade` a version, where the newest is not wanted.
    """
    changed = project if manifest is None else project.with_text(manifest)
    previous = previous or _previous_lock(project)
    wanted = [Locked(name, version, "", ()) for name, version in (exact or {}).items()]
    released = {canonical_name(name) for name in upgrade}
    for name in released - set(previous.versions):
        choices = list_choices(name, previous.versions)
        raise InputError(f"{project.name} does not lock {name!r}. {choices}")
    held = [] if upgrade_all else [p for p in previous.packages if p.name not in released]
    resolver = _Resolver(changed, held, wanted)
    notes = [resolver.add(name, previous) for name in changed.accelerators]
    solution = resolver.found
    resolved = (_as_spelt_before(package, previous) for package in resolver.resolved)
    packages = {_with_hashes(changed, p, solution, held) for p in resolved} | resolver.kept
    notes += [*_uncovered(packages - set(previous.packages), solution), prologue_advice(changed)]
    needs = {p.name: tuple(sorted(solution.needs[p.name])) for p in resolver.resolved}
    # uv saw only a placeholder for a kept package, so its dependencies come from the old lock.
    known = previous.needs or {}
    needs |= {p.name: known[p.name] for p in resolver.kept if p.name in known}
    lock = Lock(tuple(sorted(packages)), changed.requested, needs)
    text = manifest_for(changed, lock.packages)
    return Resolution(project, text, lock, previous, tuple(filter(None, notes)))


def _as_spelt_before(package: Locked, previous: Lock) -> Locked:
    """Keep an entry's marker as it was written, so that another uv changes no lock and no id."""
    for earlier in previous.packages:
        if earlier.pin == package.pin and are_equivalent(earlier.marker, package.marker):
            return dataclasses.replace(package, marker=earlier.marker)
    return package


def moved_packages(before: Lock, after: Lock) -> dict[str, list[str | None]]:
    old, new = before.versions, after.versions
    return {n: [old.get(n), new.get(n)] for n in sorted(old | new) if old.get(n) != new.get(n)}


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
    for platform in PLATFORMS.values():
        with contextlib.suppress(index.IndexUnreachableError):
            hashes |= {file.hash for file in index.list_files(project, package, platform)}
    if not hashes:
        raise PinfoldError(f"No hash of {package.pin} could be had. Lock it from an index.")
    return hashes


def _uncovered(packages: Collection[Locked], solution: Candidate) -> Iterator[str]:
    for name, platform in PLATFORMS.items():
        lacking = {
            package.name
            for package in packages
            if platform.needs(package, package.extra or "")
            and (files := solution.files.get(package.pin))
            and not platform.choose(files)
        }
        if lacking:
            yield (
                f"The index has no file for {name} of {', '.join(sorted(lacking))}. To run there, "
                "lock those with --upgrade-package and an index that has them."
            )


def _previous_lock(project: Project) -> Lock:
    """Return the lock or, if it is missing or broken, the versions that the manifest holds."""
    try:
        return Lock.read(project.folder)
    except InputError as error:
        if "newer pinfold" in str(error):
            raise
    stated = project.setting("tool", "uv", "constraint-dependencies")
    lines = stated if has_generated_block(project) else []
    return Lock.parse("\n".join(lines), str(project.folder / MANIFEST))

"""`pinfold lock`: fixing all that a project's manifest names, with as few changes as possible."""

import dataclasses
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pinfold.machine import canonical_name
from pinfold.project.lab import pinning
from pinfold.project.locks.entries import Entries, LabPin
from pinfold.project.locks.lock import BUILDER, RATTLER, Lock, Locked
from pinfold.project.locks.manifest import has_generated_block, make_wheels_folder, manifest_for
from pinfold.project.locks.versions import resolve_packages
from pinfold.project.pins.sourcing import prologue_advice
from pinfold.project.programs.locking import ProgramLocker, needs_conda
from pinfold.project.programs.settings import check_keys, environments_of, tools_of
from pinfold.project.project import (
    LOCK,
    MANIFEST,
    Project,
    lock_file_of,
    read_text,
    requirement_name,
)
from pinfold.project.published.catalog import lock_publications, names_used_by
from pinfold.spec.errors import InputError, list_choices
from pinfold.store.documents import digest
from pinfold.store.location import Location
from pinfold.tools import git

_RATTLER_VERSIONS = ">=0.30,<0.31"
_OWN_GROUP = "pinfold"
"""The dependency group of what installs tools and builds lab packages. Only the lock has it."""


@dataclass(frozen=True)
class Resolution:
    """A project's new manifest and lock, not yet written."""

    project: Project
    manifest: str
    lock: Lock
    previous: Lock
    notes: tuple[str, ...] = ()
    """What the index kept from being locked, and what the user has yet to do."""
    files: Mapping[str, str] = field(default_factory=dict)
    """The environments' locks and the lab packages' stand-ins, by their paths in the project."""

    @property
    def changed(self) -> bool:
        old, new, folder = self.previous, self.lock, self.project.folder
        is_same_lock = (old.packages, old.entries) == (new.packages, new.entries)
        has_same_requests = old.requested in (None, new.requested)
        has_same_files = all(
            (folder / path).exists() and read_text(folder / path) == text
            for path, text in {MANIFEST: self.manifest, **self.files}.items()
        )
        return not (is_same_lock and has_same_requests and has_same_files)

    @property
    def adds_needs(self) -> bool:
        """Whether the recorded dependencies changed. A lock without them is coarse, not stale."""
        return self.lock.needs != self.previous.needs

    def write(self, folder: Path) -> None:
        make_wheels_folder(folder)
        for path, text in self.files.items():
            if not (folder / path).exists() or read_text(folder / path) != text:
                Location.parse(folder / path).write(text.encode())
        if self.lock is not self.previous:
            Location.parse(folder / LOCK).write(str(self.lock).encode())
        Location.parse(folder / MANIFEST).write(self.manifest.encode())
        old, new = self.previous.entries, self.lock.entries
        for name in old.get("lab", {}).keys() - new.get("lab", {}).keys():
            shutil.rmtree(folder / pinning.PINS / name, ignore_errors=True)
        for name in old.get("environments", {}).keys() - new.get("environments", {}).keys():
            (folder / lock_file_of(name)).unlink(missing_ok=True)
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
    moves: Mapping[str, str | None] | None = None,
    upgrade_all: bool = False,
    previous: Lock | None = None,
) -> Resolution:
    """Lock a project, or a changed manifest for it, changing as few versions as possible.

    `moves` names what must move, each with a version or a revision, or None for the newest.
    `upgrade_all` moves all that comes from an index or a channel.
    """
    changed = project if manifest is None else project.with_text(manifest)
    previous = previous or _previous_lock(project)
    known = _versions_in(previous)
    moves = {n if n in known else canonical_name(n): to for n, to in (moves or {}).items()}
    for name in moves.keys() - known.keys():
        raise InputError(f"{project.name} does not lock {name!r}. {list_choices(name, known)}")
    check_keys(changed)
    changed = pinning.with_lab_pins(pinning.with_git_sources_released(changed, moves), moves)
    names = names_used_by(changed)
    programs = [*tools_of(changed), *environments_of(changed)]
    if pinning.lab_pins(changed) or programs or names:
        _require_recent_harness(changed)
    published = lock_publications(changed, names, previous, moves)
    builders = pinning.build_requirements(changed)

    indexed = {package.name for package in previous.packages if not package.from_url}
    wanted = [
        Locked(n, version, "", ()) for n, version in moves.items() if version and n in indexed
    ]
    held = [] if upgrade_all else [p for p in previous.packages if p.name not in moves]
    lock, notes, _ = resolve_packages(_with_own_group(changed, builders), previous, held, wanted)
    changed = pinning.with_git_commits(changed, lock)

    lab = _lab_entries(changed, builders, lock)
    locker = ProgramLocker(changed, lock, previous, programs if upgrade_all else moves)
    entries: Any = Entries(
        lab=lab, tools=locker.tools(), environments=locker.environments(), published=published
    )
    entries = {kind: named for kind, named in entries.items() if named}
    lock = dataclasses.replace(lock, requested=changed.requested, entries=entries)
    for name, version in moves.items():
        if version and name in programs:
            raise InputError(f"Write the version of {name} into {MANIFEST}, and leave it out here.")
    for name, pin in lab.items():
        locker.files |= pinning.stand_in_files(changed, name, pin["build"])
    notes += [*locker.notes, *filter(None, [prologue_advice(changed)])]
    text = manifest_for(changed, lock.packages)
    return Resolution(project, text, lock, previous, tuple(notes), locker.files)


def moved_packages(before: Lock, after: Lock) -> dict[str, list[str | None]]:
    old, new = _versions_in(before), _versions_in(after)
    return {n: [old.get(n), new.get(n)] for n in sorted(old | new) if old.get(n) != new.get(n)}


def _versions_in(lock: Lock) -> dict[str, str]:
    """Return a short version of everything that a lock fixes, by its name."""
    entries, versions = lock.entries, dict(lock.versions)
    versions |= {package.name: package.commit[:12] for package in lock.packages if package.commit}
    versions |= {name: pin["rev"][:12] for name, pin in entries.get("lab", {}).items()}
    versions |= {name: result["id"] for name, result in entries.get("published", {}).items()}
    others = {
        n: f"{t['version']} ({digest(t['files'])[:8]})" for n, t in entries.get("tools", {}).items()
    }
    others |= {name: digest(entry)[:12] for name, entry in entries.get("environments", {}).items()}
    # A tool may share its name with a Python package, as jq does.
    shared = {n: f"{versions[n]}, and the tool {others[n]}" for n in versions.keys() & others}
    return versions | others | shared


def _with_own_group(project: Project, builders: Mapping[str, Collection[str]]) -> Project:
    import tomlkit

    needed = [requirement for requires in builders.values() for requirement in requires]
    if BUILDER.name in map(requirement_name, needed):  # The manifest allows uv no other version.
        needed.append(BUILDER.pin)
    if needs_conda(project):
        needed.append(RATTLER + _RATTLER_VERSIONS)
    if not needed:
        return project
    document: Any = tomlkit.parse(project.text)
    document.setdefault("dependency-groups", {})[_OWN_GROUP] = needed
    return project.with_text(tomlkit.dumps(document))


def _lab_entries(
    project: Project, builders: Mapping[str, Collection[str]], lock: Lock
) -> dict[str, LabPin]:
    entries = {}
    for name, pin in sorted(pinning.lab_pins(project).items()):
        needed = lock.with_all_they_need(map(requirement_name, builders[name]))
        versions = {p.pin for p in lock.packages if p.name in needed and not p.from_url}
        entries[name] = pin | {"build": sorted(versions)}
    return entries


def _require_recent_harness(project: Project) -> None:
    """Refuse a pinned harness that would ignore the lock's further entries."""
    tree = project.pin and project.pin.tree
    files = tree and git(project.folder, "ls-tree", "--full-tree", f"{tree}:src/pinfold")
    entries = f"{tree}:src/pinfold/project/locks/entries.py"
    if files and git(project.folder, "cat-file", "-e", entries) is None:
        raise InputError(
            f"The harness that {project.name} pins knows no lab packages, tools, environments or "
            f"published results. Move it, with `pinfold lock {project.name} --pin`."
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

"""The verb `lock`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from pinfold.project.locks.locking import keep_lock, moved_packages, resolve
from pinfold.project.project import pin_of
from pinfold.spec.errors import InputError
from pinfold.workspace.projects import choose_projects, parse_move
from pinfold.workspace.result import Result

_log = logging.getLogger(__name__)


class LockedExperiment(TypedDict):
    name: str
    changed: bool
    packages: dict[str, list[str | None]]
    """The old and the new version of each package that has moved."""
    notes: list[str]


@dataclass(frozen=True, kw_only=True, repr=False)
class Locks(Result):
    experiments: list[LockedExperiment]


def lock(
    experiments: Sequence[str] = (),
    *,
    every: bool = False,
    pin: str | None = None,
    upgrade: bool = False,
    upgrade_packages: Sequence[str] = (),
    check: bool = False,
    manifest_only: bool = False,
) -> Locks:
    """Write experiments' locks, keeping the versions that they have. `check` writes nothing."""
    if manifest_only and (pin or upgrade or upgrade_packages):
        raise InputError("--manifest-only moves no pin and no package. Leave one of them out.")
    moves = dict(map(parse_move, upgrade_packages))
    projects = choose_projects(experiments, every, skip_frozen=not manifest_only)
    for project in [] if check or manifest_only else projects:
        project.require_unfrozen()
    resolutions = []
    for project in projects:
        if manifest_only:
            resolutions.append(keep_lock(project))
            continue
        _log.info("Resolving %s", project.name)
        manifest = pin and project.text_with_pin(pin_of(project.folder, pin))
        resolutions.append(resolve(project, manifest, moves, upgrade))
    reports, lines = [], []
    for resolution in resolutions:
        name, notes = resolution.project.name, list(resolution.notes)
        changed = resolution.changed or (resolution.adds_needs and not check)
        moved = moved_packages(resolution.previous, resolution.lock)
        if changed and not check:
            resolution.write(resolution.project.folder)
        outcome = ("out of date" if check else "written") if changed else "up to date"
        lines.append(f"{name}: {len(resolution.lock.versions)} packages, {outcome}")
        for package, (old, new) in moved.items() if resolution.previous.packages else ():
            lines.append(f"  {package}: {old or 'added'} -> {new or 'removed'}")
        lines += [f"  {note}" for note in notes]
        reports.append(LockedExperiment(name=name, changed=changed, packages=moved, notes=notes))
    is_stale = check and any(report["changed"] for report in reports)
    return Locks(experiments=reports, text="\n".join(lines), succeeded=not is_stale)

"""Write an experiment's requirements.lock, keeping the versions that it already has.

examples:
  pinfold lock exp108
  pinfold lock exp108 --upgrade-package jax
  pinfold lock --all --pin
  pinfold lock exp75 --manifest-only
"""

import argparse
import logging

from pinfold.cli.command import Result
from pinfold.cli.projects import choose_projects
from pinfold.project.locks.locking import keep_lock, moved_packages, resolve
from pinfold.project.project import pin_of
from pinfold.spec.errors import InputError

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiments", nargs="*", metavar="EXP", help="a name or folder; default: this folder")
    add("--all", action="store_true", help="every experiment that is not frozen")
    add("--pin", nargs="?", const="HEAD", metavar="COMMIT", help="move the pin; default: HEAD")
    add("--upgrade", action="store_true", help="take the newest version of every package")
    add("--upgrade-package", action="append", default=[], metavar="NAME", help="or of this one")
    add("--check", action="store_true", help="write nothing; exit 1 if a lock is out of date")
    add(
        "--manifest-only",
        action="store_true",
        help="keep the lock and the ids, and ask no index; also for a frozen experiment",
    )


def run(options: argparse.Namespace) -> Result:
    if options.manifest_only and (options.pin or options.upgrade or options.upgrade_package):
        raise InputError("--manifest-only moves no pin and no package. Leave one of them out.")
    projects = choose_projects(options.experiments, options.all, not options.manifest_only)
    for project in projects:
        if not (options.check or options.manifest_only):
            project.require_unfrozen()
    resolutions = []
    for project in projects:
        if options.manifest_only:
            resolutions.append(keep_lock(project))
            continue
        _log.info("Resolving %s", project.name)
        manifest = options.pin and project.text_with_pin(pin_of(project.folder, options.pin))
        resolutions.append(resolve(project, manifest, options.upgrade_package, options.upgrade))
    reports, lines = [], []
    for resolution in resolutions:
        name, changed = resolution.project.name, resolution.changed
        changed |= resolution.adds_needs and not options.check
        moved = moved_packages(resolution.previous, resolution.lock)
        if changed and not options.check:
            resolution.write(resolution.project.folder)
        outcome = ("out of date" if options.check else "written") if changed else "up to date"
        lines.append(f"{name}: {len(resolution.lock.versions)} packages, {outcome}")
        if resolution.previous.packages:
            lines += [
                f"  {n}: {old or 'added'} -> {new or 'removed'}" for n, (old, new) in moved.items()
            ]
        notes = list(resolution.notes)
        lines += [f"  {note}" for note in notes]
        reports.append({"name": name, "changed": changed, "packages": moved, "notes": notes})
    stale = options.check and any(report["changed"] for report in reports)
    return Result("\n".join(lines), {"experiments": reports}, int(stale))

"""Checking what a lock fixes beside packages from an index, and the published results' files."""

import functools
from collections.abc import Iterator
from pathlib import Path

from pinfold.project.audit.findings import Finding, line_of
from pinfold.project.audit.history import GitHistory
from pinfold.project.lab.pinning import lab_pins, stand_in_files
from pinfold.project.locks.environment import unlocked_entries
from pinfold.project.locks.lock import Lock
from pinfold.project.programs.environments import checked_lock_of
from pinfold.project.programs.settings import environments_of, tools_of
from pinfold.project.project import MANIFEST, Project, read_text
from pinfold.project.published.catalog import names_used_by, published_files, read_publication
from pinfold.spec.errors import InputError, PinfoldError


def entry_findings(project: Project, history: GitHistory) -> Iterator[Finding]:
    """Yield the faults in a project's lab packages, tools, environments and published inputs."""
    finding, relock = functools.partial(_finding, project), f"Run `pinfold lock {project.name}`."
    try:
        lock = Lock.read(project.folder)
    except InputError:
        return  # Reported with the lock's other faults.
    pins, entries = lab_pins(project), lock.entries
    for name, pin in pins.items():
        if fault := history.fault_of_lab_pin(pin):
            fix = f"Run `pinfold lock {project.name} --upgrade-package {name}@COMMIT`."
            yield finding(f'path = "{pin["path"]}"', *fault, fix)
    for name, pin in entries.get("lab", {}).items():
        for path, text in stand_in_files(project, name, pin.get("build", ())).items():
            if not (project.folder / path).exists() or read_text(project.folder / path) != text:
                yield finding(name, "lock-mismatch", f"{path} is missing or edited.", relock)
    try:
        for name in unlocked_entries(project, lock):
            message = f"The manifest and the lock disagree on {name}."
            yield finding(name, "lock-mismatch", message, relock)
        for name, entry in entries.get("environments", {}).items():
            checked_lock_of(project.folder, name, entry)
        stated = {*pins, *tools_of(project), *environments_of(project)}
    except InputError as error:
        message = str(error).replace(f"{project.folder}/", "")
        yield finding("[tool.pinfold", "unreadable", message, "")
        return
    locked = {*entries.get("lab", ()), *entries.get("tools", ()), *entries.get("environments", ())}
    for name in sorted(locked - stated):
        message = f"{name} was removed from the manifest, but not from the lock."
        yield finding("[tool.pinfold", "lock-mismatch", message, relock)
    try:
        used = names_used_by(project)
    except InputError:
        return  # A module that does not parse is reported with the code's other faults.
    for name in sorted(set(used) - entries.get("published", {}).keys()):
        yield finding(name, "unlocked", f"The lock has no version of {name}.", relock)


def publication_findings(root: Path) -> Iterator[Finding]:
    for file in published_files(root):
        try:
            read_publication(file)
        except PinfoldError as error:
            yield Finding(file, 1, "unreadable", str(error).replace(f"{root}/", ""), "")


def _finding(project: Project, needle: str, rule: str, message: str, fix: str) -> Finding:
    return Finding(project.folder / MANIFEST, line_of(project.text, needle), rule, message, fix)

"""Checking an experiment's manifest against its lock."""

import functools
import re
from collections.abc import Iterator

from packaging.requirements import InvalidRequirement, Requirement

from pinfold.machine import canonical_name
from pinfold.project.audit.findings import Finding, line_of
from pinfold.project.lab.pinning import PINS, lab_pins
from pinfold.project.locks.lock import Lock
from pinfold.project.locks.manifest import constraints, needless_demands
from pinfold.project.project import FULL_HASH, LOCK, MANIFEST, Project, read_text
from pinfold.spec.errors import InputError

_UPPER_BOUNDS = ("<", "<=", "==", "===", "~=")
_parse = functools.cache(Requirement)


def dependency_findings(project: Project, harness: Project | None) -> Iterator[Finding]:
    """Yield the faults in an experiment's dependencies and lock.

    `harness` is the manifest of the pinned `lib/`, if the git history has it.
    """
    lock = None
    try:
        lock = Lock.read(project.folder)
    except InputError as error:
        at = re.search(rf"{LOCK}:(\d+): ", str(error))
        message = (
            "This line is not a locked package." if at else str(error).partition(". ")[0] + "."
        )
        yield Finding(
            project.folder / LOCK, int(at[1]) if at else 1, "unlocked", message, _relock(project)
        )
    # `pinfold lock` leaves out, and says so, an accelerator whose packages the index refuses.
    locked = {package.extra for package in lock.packages} if lock else set()
    try:
        left_out = [texts for name, texts in project.accelerators.items() if name not in locked]
    except InputError as error:
        left_out, message = [], str(error).replace(f" in {project.folder / MANIFEST}", "")
        yield _finding(project, "accelerators]", "unreadable", message, "Correct it.")
    for text in project.requirements:
        against = None if any(text in texts for texts in left_out) else lock
        yield from _requirement_findings(project, text, against, harness)
    for name in needless_demands(project):
        message = f"With {name} as it is, `uv run` needs more of an index than what it installs."
        fix = f"Run `pinfold lock {project.name}{' --manifest-only' if project.frozen else ''}`."
        yield _finding(project, f"{name} =", "needs-index", message, fix)
    if lock:
        yield from _lock_findings(project, lock)
    if not project.setting("tool", "uv", "required-version"):
        fix = 'Add `required-version = ">=0.13"` under [tool.uv].'
        yield _finding(project, "[tool.uv]", "unbounded", "Older versions of uv mix up pins.", fix)


def _requirement_findings(
    project: Project, text: str, lock: Lock | None, harness: Project | None
) -> Iterator[Finding]:
    try:
        wanted = _parse(text)
    except InvalidRequirement:
        yield _finding(
            project, text, "unreadable", f"{text!r} is not a requirement.", "Correct it."
        )
        return
    name = canonical_name(wanted.name)
    if name == "pinfold":
        extras = (harness and harness.setting("project", "optional-dependencies")) or {}
        needs = list((harness and harness.setting("project", "dependencies")) or [])
        needs += [need for extra in wanted.extras for need in extras.get(extra, [])]
        for problem in (_unmet(_parse(need), lock) for need in needs if lock):
            if problem:
                message = f"The pinned harness needs {problem[1]}"
                yield _finding(project, text, "lock-mismatch", message, _relock(project))
        return
    source = project.setting("tool", "uv", "sources", wanted.name)
    source = source if isinstance(source, dict) else {}
    if "git" in source or (wanted.url or "").startswith("git+"):
        if not FULL_HASH.search(str(source.get("rev") or wanted.url)):
            message = f"{name} comes from git without a fixed commit."
            fix = _relock(project) if "git" in source else "Name all 40 digits of the commit."
            yield _finding(project, text, "unbounded", message, fix)
    elif "path" in source:
        if name not in lab_pins(project) or source["path"] != f"{PINS}/{name}":
            message = f"{name} comes from a path, and is not pinned."
            yield _finding(project, text, "unlocked", message, _relock(project))
        return
    elif not (
        wanted.url or "url" in source or any(s.operator in _UPPER_BOUNDS for s in wanted.specifier)
    ):
        fix = f'Bound it, as in "{name}>=1.2,<2".'
        yield _finding(project, text, "unbounded", f"{name} has no upper bound.", fix)
    if lock and (problem := _unmet(wanted, lock)):
        yield _finding(
            project, text, problem[0], f"The manifest asks for {problem[1]}", _relock(project)
        )


def _unmet(wanted: Requirement, lock: Lock) -> tuple[str, str] | None:
    name = canonical_name(wanted.name)
    locked = [package for package in lock.packages if package.name == name]
    if not locked:
        needless = wanted.marker and not wanted.marker.evaluate()
        return None if needless else ("unlocked", f"{wanted}, which is not in the lock.")
    if any(p.from_url or wanted.specifier.contains(p.version, prereleases=True) for p in locked):
        return None
    return "lock-mismatch", f"{wanted}, but the lock has {locked[0].version}."


def _lock_findings(project: Project, lock: Lock) -> Iterator[Finding]:
    fix = _relock(project)
    for package in lock.packages:
        if not package.hashes and not package.from_url:
            line = line_of(read_text(project.folder / LOCK), f"\n{package.name}==") + 1
            yield Finding(
                project.folder / LOCK, line, "unlocked", f"{package.name} has no hash.", fix
            )
    stated = project.setting("tool", "uv", "constraint-dependencies")
    stated = set(map(str, stated)) if isinstance(stated, list) else set()
    if not stated:
        message = "The generated block is missing, so `uv run` would resolve afresh."
        yield _finding(project, "[tool.uv]", "lock-mismatch", message, fix)
    elif unequal := sorted(stated ^ set(constraints(lock.packages))):
        for name in dict.fromkeys(line.partition("==")[0] for line in unequal):
            message = (
                f"The manifest and the lock ({lock.versions.get(name, 'none')}) disagree on {name}."
            )
            at = line_of(project.text, f'    "{name}==', "constraint-dependencies")
            yield Finding(project.folder / MANIFEST, at, "lock-mismatch", message, fix)
    for name in sorted(set(lock.requested or ()) - set(project.requested)):
        message = f"{name} was removed from the manifest, but not from the lock."
        yield _finding(project, "dependencies", "lock-mismatch", message, fix)


def _finding(project: Project, needle: str, rule: str, message: str, fix: str) -> Finding:
    line = line_of(project.text, f'"{needle}"', needle)
    return Finding(project.folder / MANIFEST, line, rule, message, fix)


def _relock(project: Project) -> str:
    return f"Run `pinfold lock {project.name}`."

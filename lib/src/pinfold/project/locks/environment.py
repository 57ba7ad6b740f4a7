"""Checking the running environment against an experiment's pin and lock."""

import json
from collections.abc import Iterator
from typing import cast

from pinfold.machine import canonical_name, installed_versions
from pinfold.project.lab.pinning import lab_pins
from pinfold.project.locks.lock import Lock
from pinfold.project.pins import harness
from pinfold.project.programs.settings import channels_of, check_keys, environments_of, tools_of
from pinfold.project.project import LOCK, MANIFEST, Project, tree_of
from pinfold.spec.errors import InputError


def package_differences(project: Project, lock: Lock, installed: dict[str, str]) -> list[str]:
    """Return a line for each package that is missing, stray, or not at the locked version."""
    allowed = {p.name: p for p in lock.packages if p.applies(p.extra or "")}
    never_locked = {"pinfold", canonical_name(str(project.setting("project", "name")))}
    never_locked |= lock.entries.get("lab", {}).keys()
    lines = []
    for name in sorted((installed.keys() | allowed.keys()) - never_locked):
        locked, version = allowed.get(name), installed.get(name)
        if locked is None:
            lines.append(f"{name} {version} is installed, but not locked")
        elif version is None:
            if any(p.name == name and p.applies() for p in lock.packages):
                lines.append(f"{name} {locked.version} is locked, but not installed")
        elif locked.commit and (commit := _installed_commit(name)) not in (None, locked.commit):
            lines.append(f"{name} is at commit {commit}, but {locked.commit} is locked")
        elif not locked.from_url and version != locked.version:
            lines.append(f"{name} is {version}, but {locked.version} is locked")
    return lines


def _installed_commit(name: str) -> str | None:
    import importlib.metadata

    origin = json.loads(importlib.metadata.distribution(name).read_text("direct_url.json") or "{}")
    return cast(str | None, origin.get("vcs_info", {}).get("commit_id"))


def unlocked_entries(project: Project, lock: Lock) -> Iterator[str]:
    """Yield the name of each lab package, tool or environment that the lock has otherwise."""
    check_keys(project)
    for name, pin in lab_pins(project).items():
        locked = lock.entries.get("lab", {}).get(name)
        if not locked or locked["tree"] != pin["tree"]:
            yield name
    for name, wanted in tools_of(project).items():
        tool = lock.entries.get("tools", {}).get(name)
        if not tool or (tool["wanted"], tool["channels"]) != (wanted, channels_of(project)):
            yield name
    for name, stated in environments_of(project).items():
        entry = lock.entries.get("environments", {}).get(name)
        python = entry and entry["python"] and entry["python"]["wanted"]
        if not entry or (python, entry["dependencies"]) != stated:
            yield name


def check_environment(project: Project, lock: Lock) -> list[str]:
    """Refuse an environment that is not the pinned one.

    Unpinned harness code may need other packages, so with it the differences are returned
    instead, to count in the run's id.
    """
    if names := ", ".join(unlocked_entries(project, lock)):
        raise InputError(
            f"{project.folder / MANIFEST} and its lock disagree on {names}. Run `uv run pinfold "
            "lock`."
        )
    differences = package_differences(project, lock, installed_versions())
    if harness.is_dirty():
        return differences
    _check_pin(project)
    if edited := harness.edited_files():
        raise InputError(
            f"The installed harness has been edited: {', '.join(edited)}. Restore it with "
            "`uv cache clean pinfold && uv sync --reinstall-package pinfold`. To try harness "
            "changes, use `uv run --with-editable ../../lib launch.py`."
        )
    if differences:
        raise InputError(
            f"This environment differs from {project.folder / LOCK}:\n"
            + "".join(f"  {line}\n" for line in differences)
            + "To restore it, delete uv.lock and run `uv sync`. If you changed the dependencies on "
            "purpose, run `uv run pinfold lock`."
        )
    return []


def _check_pin(project: Project) -> None:
    pin, stamp = project.pin, harness.stamp()
    if pin is None:
        return
    if stamp != pin:
        built = f"commit {stamp.rev}, tree {stamp.tree}" if stamp else "no pin"
        raise InputError(
            f"{project.folder / MANIFEST} pins commit {pin.rev}, tree {pin.tree}, but the "
            f"installed pinfold was built from {built}. Run `uv sync --reinstall-package pinfold`."
        )
    if (tree := tree_of(project.folder, pin.rev)) not in (None, pin.tree):
        raise InputError(
            f"{project.folder / MANIFEST} pins commit {pin.rev} with tree {pin.tree}, but that "
            f"commit's lib/ is {tree}. Set both with `uv run pinfold lock --pin COMMIT`."
        )

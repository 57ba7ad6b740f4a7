"""Locking a manifest's tools and second environments, changing as little as possible."""

import dataclasses
import functools
import sys
from collections.abc import Collection
from typing import NamedTuple

from pinfold.project.locks.entries import LockedEnvironment, LockedTool
from pinfold.project.locks.lock import Lock
from pinfold.project.locks.versions import resolve_packages
from pinfold.project.packages.platforms import HERE, PLATFORMS
from pinfold.project.programs.conda import Conda, CondaFile
from pinfold.project.programs.environments import project_of, read_lock_of
from pinfold.project.programs.settings import Environment, channels_of, environments_of, tools_of
from pinfold.project.project import Project, lock_file_of
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.store.cache import cache_folder

_SUBDIRS = {
    "linux-x86_64": "linux-64",
    "linux-aarch64": "linux-aarch64",
    "macos-arm64": "osx-arm64",
}


class _Solution(NamedTuple):
    """What a conda package needs on one platform."""

    files: dict[str, str]
    """Each file's hash, by its path. There are none if it cannot be solved."""
    version: str = ""
    own_path: str = ""
    """The path of the package's own file."""
    why: str = ""
    """Why it cannot be solved."""


def needs_conda(project: Project) -> bool:
    return bool(tools_of(project) or any(e.python for e in environments_of(project).values()))


class ProgramLocker:
    """The new entries of a project's tools and environments.

    `lock` has the project's new packages. Entries in `previous` stay unless they are `released`.
    """

    def __init__(
        self, project: Project, lock: Lock, previous: Lock, released: Collection[str]
    ) -> None:
        self._project, self._previous, self._released = project, previous, released
        self._conda = Conda(lock, (), project.folder, _uv_settings(project))
        self.notes: list[str] = []
        self.files: dict[str, str] = {}
        """The text of each environment's lock, by the name of its file."""

    def tools(self) -> dict[str, LockedTool]:
        earlier = self._previous.entries.get("tools", {})
        return {
            name: self._tool(name, wanted, None if name in self._released else earlier.get(name))
            for name, wanted in tools_of(self._project).items()
        }

    def environments(self) -> dict[str, LockedEnvironment]:
        stated = environments_of(self._project)
        return {name: self._environment(name, stated[name]) for name in stated}

    def _environment(self, name: str, stated: Environment) -> LockedEnvironment:
        earlier = self._previous.entries.get("environments", {}).get(name)
        if name in self._released or not (self._project.folder / lock_file_of(name)).exists():
            earlier = None
        python, interpreter = None, sys.executable
        if stated.python:
            python = self._tool("python", stated.python, earlier and earlier["python"])
        lock = read_lock_of(self._project.folder, name) if earlier else Lock(())
        entry = LockedEnvironment(
            dependencies=stated.dependencies,
            python=python,
            sha256=lock.sha256,
            lacks=earlier["lacks"] if earlier else {},
        )
        if entry != earlier:
            if python:
                interpreter = str(self._conda.prefix_of("python", python) / "bin/python")
            project = project_of(self._project, name, entry)
            project = dataclasses.replace(project, interpreter=interpreter)
            is_same_python = earlier and earlier["python"] == python
            try:
                lock, notes, lacks = resolve_packages(
                    project, lock, lock.packages if is_same_python else ()
                )
            except InputError as error:
                raise InputError(f"In the environment {name}: {error}") from None
            entry |= {"sha256": lock.sha256, "lacks": lacks}
            self.notes += [f"In the environment {name}: {note}" for note in notes]
        self.files[lock_file_of(name)] = str(lock)
        return entry

    def _tool(self, name: str, wanted: str, earlier: LockedTool | None) -> LockedTool:
        channels = channels_of(self._project)
        if earlier and (earlier["wanted"], earlier["channels"]) == (wanted, channels):
            return earlier
        solve = functools.cache(functools.partial(self._solve, name, channels))
        platforms = sorted(PLATFORMS, key=lambda platform: platform != HERE.name)
        newest = [solve(wanted, platform) for platform in platforms]
        if not (versions := [s.version for s in newest if s.files]):
            raise InputError(
                f"{name} {wanted} cannot be locked from {', '.join(channels)}. {newest[0].why}"
            )

        def platforms_with(version: str) -> list[str]:
            return [platform for platform in platforms if solve(f"=={version}", platform).files]

        # All platforms get one version: one that this machine has, and then the most widespread.
        version = max(
            versions, key=lambda v: (HERE.name in platforms_with(v), len(platforms_with(v)))
        )
        solutions = {p: solve(f"=={version}", p) for p in platforms_with(version)}
        if lacking := [platform for platform in PLATFORMS if platform not in solutions]:
            self.notes.append(
                f"The channels lack {name} {version} for {' and '.join(lacking)}, so nodes that "
                "need it cannot run there."
            )
        first = next(iter(solutions.values()))
        own_file = self._conda.fetch(CondaFile(first.own_path, first.files[first.own_path]))
        return LockedTool(
            wanted=wanted,
            channels=channels,
            version=version,
            programs=self._conda.call("programs", str(own_file)),
            files={platform: solutions[platform].files for platform in sorted(solutions)},
        )

    def _solve(self, name: str, channels: list[str], versions: str, platform: str) -> _Solution:
        spec, cache = f"{name} {versions}", str(cache_folder("channels") / "repodata")
        try:
            answer = self._conda.call("solve", channels, spec, _SUBDIRS[platform], cache)
        except PinfoldError as error:
            raise InputError(
                f"{spec} cannot be locked from {', '.join(channels)}. {error}"
            ) from None
        if "why" in answer:
            return _Solution(files={}, why=answer["why"].strip())
        records = {record["name"]: record for record in answer["records"]}
        if unhashed := [package for package, record in records.items() if not record["sha256"]]:
            raise InputError(f"The channel gives no SHA-256 of {unhashed[0]}. Use another.")
        files = sorted(
            (record["path"], f"sha256:{record['sha256']}") for record in records.values()
        )
        return _Solution(dict(files), records[name]["version"], records[name]["path"])


def _uv_settings(project: Project) -> str:
    import tomlkit

    settings = project.setting("tool", "uv") or {}
    return tomlkit.dumps({name: value for name, value in settings.items() if "index" in name})

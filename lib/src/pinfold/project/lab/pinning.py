"""Fixing a manifest's sources: a lab package by its git tree, and a git dependency by its commit.

uv takes a lab package from `pins/NAME/` in the experiment. That folder holds no code of the
package: its build back end, `shared/pin/package.py`, builds the pinned tree.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pinfold.machine import canonical_name
from pinfold.project.locks.entries import LabPin
from pinfold.project.locks.lock import Lock
from pinfold.project.project import (
    FULL_HASH,
    MANIFEST,
    Project,
    monorepo_root,
    parse_toml,
    pin_of,
    requirement_name,
)
from pinfold.spec.errors import InputError
from pinfold.store.cache import cache_folder, note_use
from pinfold.store.documents import digest
from pinfold.store.location import Location
from pinfold.tools import git

PINS = "pins"
_BACKEND = "shared/pin/package.py"
_STAND_IN_MANIFEST = """\
# Written by `pinfold lock`; do not edit. The pin is in the experiment's pyproject.toml.
[build-system]
requires = {requires}
build-backend = "pinned_backend"
backend-path = ["."]
"""
_STAND_IN_BACKEND = '''\
"""Written by `pinfold lock`; do not edit. Builds the package at the experiment's pin."""

import runpy
from pathlib import Path

_hooks = runpy.run_path(str(Path(__file__).parent / {backend}))
get_requires_for_build_wheel = _hooks["get_requires_for_build_wheel"]
build_wheel = _hooks["build_wheel"]
'''
_GIT_REFERENCES = ("branch", "tag", "rev")


def lab_pins(project: Project) -> dict[str, LabPin]:
    """Return the pin of each lab package that the manifest has pinned, by the package's name."""
    settings = project.setting("tool", "uv", "config-settings-package") or {}
    return {
        name: LabPin(path=str(pin["path"]), rev=str(pin.get("rev")), tree=str(pin.get("tree")))
        for name, pin in settings.items()
        if isinstance(pin, dict) and "path" in pin and "tree" in pin
    }


def with_lab_pins(project: Project, moves: Mapping[str, str | None]) -> Project:
    """Return the project with every dependency on a folder of the monorepo pinned.

    A package keeps its pin unless it is in `moves`, which gives a revision, or None for HEAD.
    """
    import tomlkit

    root, old_pins = monorepo_root(project.folder), lab_pins(project)
    if not root or not (old_pins or any(map(_is_folder_source, _sources(project).values()))):
        return project
    document: Any = tomlkit.parse(project.text)
    sources, pins = document["tool"]["uv"].setdefault("sources", {}), dict[str, LabPin]()
    waiting = [name for name in project.requested if name != "pinfold"]
    while waiting:
        name = waiting.pop(0)
        key = next((key for key in sources if canonical_name(key) == name), name)
        if name in pins or not _is_folder_source(sources.get(key)):
            continue
        folder = project.folder / str(sources[key]["path"])
        is_stand_in = name in old_pins and sources[key]["path"] == f"{PINS}/{name}"
        path = old_pins[name]["path"] if is_stand_in else _path_in(root, folder, name)
        is_kept = name in old_pins and name not in moves and path == old_pins[name]["path"]
        pins[name] = old_pins[name] if is_kept else _pin(root, path, moves.get(name) or "HEAD")
        sources[key] = _inline(path=f"{PINS}/{name}")
        waiting += _adopt_sources(document, name, pinned_manifest(root, pins[name]), project)
    settings = document["tool"]["uv"].setdefault("config-settings-package", tomlkit.table())
    for name in old_pins.keys() - pins.keys():
        del settings[name]
    settings.update({name: _inline(**pin) for name, pin in pins.items()})
    return project.with_text(tomlkit.dumps(document))


def pinned_manifest(root: Path, pin: LabPin) -> Project:
    """Return a lab package's own manifest, as it is at the pin."""
    folder = root / pin["path"]
    text = git(root, "show", "--end-of-options", f"{pin['tree']}:{MANIFEST}")
    if text is None and git(root, "cat-file", "-e", "--end-of-options", pin["tree"]) is None:
        return Project.load(folder)  # There is no history. The build checks the folder's hash.
    text = (text or "").removeprefix("\ufeff")
    package = Project(folder, text, parse_toml(text, folder / MANIFEST))
    if not package.setting("build-system", "build-backend"):
        raise InputError(
            f"{pin['path']}/{MANIFEST} names no build-backend under [build-system], at commit "
            f"{pin['rev'][:12]}. Add one, such as setuptools.build_meta, and commit it."
        )
    return package


def build_requirements(project: Project) -> dict[str, list[str]]:
    """Return what each of a project's lab packages needs to be built, by the package's name."""
    root = monorepo_root(project.folder) or project.folder
    return {
        name: list(pinned_manifest(root, pin).setting("build-system", "requires") or ())
        for name, pin in lab_pins(project).items()
    }


def stand_in_files(project: Project, name: str, requires: Iterable[str]) -> dict[str, str]:
    """Return the files of a package's folder under `pins/`, by their paths in the experiment."""
    folder = project.folder / PINS / name
    backend = os.path.relpath((monorepo_root(project.folder) or folder) / _BACKEND, folder)
    return {f"{PINS}/{name}/{file}": text for file, text in _stand_in(backend, requires).items()}


def cached_stand_in(near: Path, name: str, requires: Iterable[str]) -> Path:
    """Return a stand-in outside any experiment. Its path stays, so uv builds each pin once."""
    files = _stand_in(str((monorepo_root(near) or near) / _BACKEND), requires)
    folder = cache_folder("pins") / digest([name, files])[:32]
    for file, text in files.items():
        if not (folder / file).exists():
            Location.parse(folder / file).write(text.encode())
    note_use(folder)
    return folder


def with_git_sources_released(project: Project, moves: Mapping[str, str | None]) -> Project:
    """Return the project with these git dependencies at a revision, or back on their branches."""
    import tomlkit

    document: Any = tomlkit.parse(project.text)
    for key, source in _sources(project).items():
        if (name := canonical_name(key)) in moves and "git" in source:
            followed = moves[name] or project.setting("tool", "pinfold", "follows", name)
            rest = {k: value for k, value in source.items() if k not in _GIT_REFERENCES}
            reference = {"rev": followed} if followed else {}
            document["tool"]["uv"]["sources"][key] = _inline(**rest, **reference)
    return project.with_text(tomlkit.dumps(document))


def with_git_commits(project: Project, lock: Lock) -> Project:
    """Return the project with each git dependency at its locked commit.

    Otherwise `uv run` in a fresh clone would take the newest commit of the branch.
    """
    import tomlkit

    document: Any = tomlkit.parse(project.text)
    commits = {package.name: package.commit for package in lock.packages}
    for key, source in _sources(project).items():
        commit = "git" in source and commits.get(name := canonical_name(key))
        if not commit or source.get("rev") == commit:
            continue
        followed = next((source[k] for k in _GIT_REFERENCES if k in source), None)
        if followed and not FULL_HASH.fullmatch(followed):
            table = document["tool"].setdefault("pinfold", tomlkit.table(is_super_table=True))
            table.setdefault("follows", tomlkit.table())[name] = followed
        rest = {k: value for k, value in source.items() if k not in _GIT_REFERENCES}
        document["tool"]["uv"]["sources"][key] = _inline(**rest, rev=commit)
    return project.with_text(tomlkit.dumps(document))


def _sources(project: Project) -> dict[str, dict[str, Any]]:
    sources = project.setting("tool", "uv", "sources") or {}
    return {
        key: source
        for key, source in sources.items()
        if isinstance(source, dict) and key != "pinfold"
    }


def _is_folder_source(source: object) -> bool:
    is_path = isinstance(source, dict) and "path" in source
    return is_path and not str(source["path"]).endswith((".whl", ".tar.gz", ".zip"))  # type: ignore[index]


def _path_in(root: Path, folder: Path, name: str) -> str:
    folder = Path(os.path.normpath(folder))
    if not folder.is_relative_to(root) or folder.is_relative_to(root / "experiments"):
        raise InputError(
            f"{name} comes from {folder}, which cannot be pinned. Move it to shared/packages/ in "
            "this repository, or depend on a git URL."
        )
    return folder.relative_to(root).as_posix()


def _pin(root: Path, path: str, revision: str) -> LabPin:
    pin = pin_of(root, revision, path)
    return LabPin(path=path, rev=pin.rev, tree=pin.tree)


def _adopt_sources(
    document: Any, package_name: str, package: Project, experiment: Project
) -> list[str]:
    """Give the experiment the sources of a lab package's dependencies, and return their names.

    uv does not see a pinned package's sources, and would take a package of that name from an index.
    """
    from packaging.requirements import Requirement

    sources, adopted = document["tool"]["uv"]["sources"], []
    dependencies = document["project"].setdefault("dependencies", [])
    needed = list(package.setting("project", "dependencies") or ())
    for text in [*experiment.requirements, *dependencies]:
        if requirement_name(text) == package_name:
            for extra in Requirement(text).extras:
                needed += package.setting("project", "optional-dependencies", extra) or ()
    extras = {
        requirement_name(text): "".join(re.findall(r"^[^;@]*?(\[.*?\])", text)) for text in needed
    }
    for key, source in _sources(package).items():
        if (name := canonical_name(key)) not in extras:
            continue
        if name not in map(canonical_name, sources):
            if "path" in source:
                source = {
                    "path": os.path.relpath(package.folder / source["path"], experiment.folder)
                }
            elif "workspace" in source or "index" in source:
                raise InputError(
                    f"{package_name} takes {name} from a uv workspace or a named index. Add {name} "
                    "to the experiment too, with its folder or that index as its source."
                )
            sources[name] = _inline(**source)
        if name not in map(requirement_name, dependencies):
            dependencies.append(name + extras[name])
        adopted.append(name)
    return adopted


def _stand_in(backend: str, requires: Iterable[str]) -> dict[str, str]:
    return {
        MANIFEST: _STAND_IN_MANIFEST.format(requires=json.dumps(list(requires))),
        "pinned_backend.py": _STAND_IN_BACKEND.format(backend=json.dumps(backend)),
    }


def _inline(**values: object) -> Any:
    """Return an inline table, spaced as uv writes one."""
    import tomlkit

    pairs = (f"{key} = {tomlkit.item(value).as_string()}" for key, value in values.items())
    return tomlkit.value(f"{{ {', '.join(pairs)} }}")

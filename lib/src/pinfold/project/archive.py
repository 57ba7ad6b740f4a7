"""One tar file in which `uv run launch.py` works with no network and no git history."""

import io
import json
import logging
import os
import platform
import sys
import tarfile
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from pinfold.data.sources.files import list_files
from pinfold.data.sources.hub import with_checksums
from pinfold.data.sources.inputs import Input
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.project.archive_parts import Packages, packages_of, published_results
from pinfold.project.audit.secrets import refuse_credentials, refuse_hidden_credentials
from pinfold.project.locks.lock import Lock
from pinfold.project.locks.manifest import OWN_WHEELS, constraints
from pinfold.project.packages.cache import PackageCache
from pinfold.project.project import MANIFEST, Project, monorepo_root
from pinfold.project.reproduce import contracts
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Use
from pinfold.spec.node import Scale
from pinfold.spec.paths import has_revision, is_url, why_missing
from pinfold.spec.secrets import refuse_secrets, secret_values
from pinfold.spec.sources import Source
from pinfold.spec.walking import PathSetting
from pinfold.store.cache import ARCHIVED_CACHE
from pinfold.store.documents import digest, encode
from pinfold.store.needs import path_settings
from pinfold.store.outputs import StoredPath
from pinfold.store.records import SettingsJson
from pinfold.tools import git, uv_or_fail

_SCANNED_BYTES = 2**24
_InputPath = tuple[str, PathSetting, str]
"""A setting's name, the setting, and its path."""
_log = logging.getLogger(__name__)


class ArchiveSummary(TypedDict):
    """The content of `archive.json`."""

    experiment: str
    folder: str
    """The experiment's folder within the archive."""
    pin: dict[str, str] | None
    platform: str
    python: str
    extra: str | None
    """The accelerator whose packages are included."""
    ids: dict[str, dict[str, str]]
    """Each node's id, by scale and then by name."""
    left_out: dict[str, str]
    """Why each input that is not included was left out, by its path."""


def write_archive(
    project: Project, file: Path, max_data_bytes: int, extra: str, cache: PackageCache | None
) -> ArchiveSummary:
    """Write the experiment's archive, and return the summary in its `archive.json`."""
    root = monorepo_root(project.folder) or project.folder
    relative_folder = project.folder.relative_to(root)
    _log.info("Planning %s in its own environment", project.name)
    uv_or_fail(
        project.folder, "install the experiment", "sync", "--inexact", "--no-compile-bytecode"
    )
    answers = {
        s: contracts.ask(project.folder, "plan", "--scale", s) for s in typing.get_args(Scale)
    }
    plans = {scale: [*plan.get("artifacts", ()), *plan["runs"]] for scale, plan in answers.items()}
    nodes = [node for scale in plans.values() for node in scale]
    specs = [node["spec"] for node in nodes if node.get("kind", "run") in ("run", "function")]
    published = published_results(nodes, max_data_bytes)
    members, left_out = experiment_members(
        project, specs, max_data_bytes - published.size, published.folders
    )
    members |= {relative_folder / name: file for name, file in published.members.items()}
    # The archived experiment trains its own models again.
    own_ids = {node["id"] for node in nodes if node.get("kind") != "published"}
    left_out = published.left_out | {
        path: why
        for path, why in left_out.items()
        if not ((stored := StoredPath.parse(path)) and stored.id in own_ids)
    }

    _log.info("Collecting packages")
    packages = packages_of(project, extra, cache)
    members |= {Path(OWN_WHEELS, name): file for name, file in packages.installed.items()}
    members |= {relative_folder / OWN_WHEELS / n: file for n, file in packages.on_demand.items()}
    members[relative_folder / f"{MANIFEST}.original"] = project.folder / MANIFEST
    wheels = os.path.relpath(root / OWN_WHEELS, project.folder)
    members[relative_folder / MANIFEST] = _offline_manifest(
        project, wheels, packages, extra
    ).encode()
    summary: ArchiveSummary = {
        "experiment": project.name,
        "folder": (project.name / relative_folder).as_posix(),
        "pin": vars(project.pin) if project.pin else None,
        "platform": f"{sys.platform} {platform.machine()}",
        "python": "{}.{}".format(*sys.version_info),
        "extra": extra or None,
        "ids": {scale: {run["name"]: run["id"] for run in runs} for scale, runs in plans.items()},
        "left_out": left_out,
    }
    members[Path("archive.json")] = encode(summary)
    write_tar(file, project.name, members)
    return summary


def experiment_members(
    project: Project, specs: list[SettingsJson], max_data_bytes: int, skipped: tuple[str, ...] = ()
) -> tuple[dict[Path, Path | bytes], dict[str, str]]:
    """Return the files that these runs need, by relative path, and why any data is left out.

    Inputs in the `skipped` folders are the caller's to add.
    """
    paths = [entry for entry in _paths(specs) if not f"{entry[2]}/".startswith(skipped)]
    root = monorepo_root(project.folder) or project.folder
    data, data_left_out, left_out = _choose_data(paths, root, max_data_bytes)
    ignored = _ignored(project)
    sources = [f for f in project.files() if f not in data_left_out and f not in ignored]
    members: dict[Path, Path | bytes] = {f.relative_to(root): f for f in [*sources, *data]}
    members |= dict(_tokenizer_members(paths, root, project.folder.relative_to(root)))
    _refuse_credentials(members, sources)
    return members, left_out


def _paths(specs: list[SettingsJson]) -> Iterator[_InputPath]:
    """Yield each input path once, with its setting and the setting's name.

    Artifacts are skipped, because the archived experiment can make them again.
    """
    seen = set()
    for spec in specs:
        for name, setting in path_settings({"spec": spec}).items():
            use = (name.partition(".")[0], setting.path, name == "data.tokenizer")
            stored = StoredPath.parse(setting.path)
            if use not in seen and not (stored and stored.is_artifact):
                seen.add(use)
                yield name, setting, setting.path


def _choose_data(
    paths: list[_InputPath], root: Path, budget: int
) -> tuple[list[Path], set[Path], dict[str, str]]:
    """Return the data files to include, those to leave out, and why each source is left out.

    The budget is spent in the order of `paths`, so smaller scales come first.
    """
    taken: dict[Path, None] = {}
    passed_over: set[Path] = set()
    left_out = {}
    for name, setting, path in paths:
        if name == "data.tokenizer":
            continue
        if setting.use is Use.MODEL:
            left_out[path] = "it is a pretrained model"
            continue
        if is_url(path) or not Path(path).is_relative_to(root):
            left_out[path] = "it is remote" if is_url(path) else "it lies outside the project"
            continue
        section, is_source = setting.holder, setting.section_class is Source
        listed = (
            list_files(path, section.get("raw", False), section.get("format"))
            if is_source
            else Input(path).files.values()
        )
        files = {Path(str(file)): file.size for file in listed}
        if not is_source:
            refuse_hidden_credentials(Path(path), files)
        size = sum(size for file, size in files.items() if file not in taken)
        if size > budget:
            left_out[os.path.relpath(path, root)] = (
                f"its {size / 2**20:,.1f} MiB are over --max-data"
            )
            passed_over |= files.keys()
            continue
        budget -= size
        # A data set's source and licence travel with it.
        notices = [n for f in files for p in ("README*", "LICEN[CS]E*") for n in f.parent.glob(p)]
        taken |= dict.fromkeys([*files, *notices])
    named = {path: why for path, why in left_out.items() if not why_missing(path)}
    return list(taken), passed_over - taken.keys(), named


def _tokenizer_members(
    paths: list[_InputPath], root: Path, relative_folder: Path
) -> Iterator[tuple[Path, bytes]]:
    for setting, _, path in paths:
        if setting != "data.tokenizer" or why_missing(path):
            continue
        if has_revision(path):
            folder = relative_folder / ARCHIVED_CACHE / "tokenizers" / digest(path)
        elif not is_url(path) and Path(path).is_relative_to(root):
            folder = Path(path.removesuffix("/tokenizer.json")).relative_to(root)
        else:
            raise InputError(f"The tokenizer {path} is outside the project. Copy it in first.")
        files = Tokenizer.load(path).files
        if has_revision(path):
            files = with_checksums(files)
        yield from ((folder / name, content) for name, content in files.items())


def _ignored(project: Project) -> set[Path]:
    listed = git(
        project.folder,
        "ls-files",
        "-z",
        "--others",
        "--ignored",
        "--exclude-standard",
        "--directory",
    )
    ignored = [project.folder / name for name in (listed or "").split("\0") if name.strip("./")]
    return {f for f in project.files() if any(f.is_relative_to(path) for path in ignored)}


def _refuse_credentials(members: dict[Path, Path | bytes], sources: list[Path]) -> None:
    secrets = secret_values()
    for member in members.values():
        if isinstance(member, Path) and member.stat().st_size <= _SCANNED_BYTES:
            refuse_secrets(member.read_bytes(), member, secrets)
    for file in sources:
        refuse_credentials(file)


def _offline_manifest(project: Project, wheels: str, packages: Packages, extra: str) -> str:
    """Return a manifest that installs the same packages from the archive's wheels.

    The lock is untouched, so the ids stay the same.
    """
    extras = project.setting("project", "optional-dependencies") or {}
    needed = Lock.read(project.folder).needed_here(extra)
    exact = sorted({line.partition(" ;")[0] for line in constraints(needed)})
    dependencies = "".join(f"    {json.dumps(line)},\n" for line in [*packages.own, *exact])
    sources = "".join(
        f"sources.{name} = {{ path = {json.dumps(f'{wheels}/{file}')} }}\n"
        for name, file in packages.own.items()
    )
    here = f"sys_platform == '{sys.platform}' and platform_machine == '{platform.machine()}'"
    return f"""\
# Written by `pinfold archive`. The experiment's own manifest is {MANIFEST}.original.
[project]
name = {json.dumps(project.setting("project", "name"))}
version = "0"
requires-python = {json.dumps(project.setting("project", "requires-python") or "")}
optional-dependencies = {{ {", ".join(f"{json.dumps(name)} = []" for name in extras)} }}
dependencies = [
{dependencies}]

[tool.pinfold]
# From locked source archives, so the lock has no hash of these.
built-wheels = {json.dumps(packages.built)}

[tool.uv]
offline = true
no-index = true
find-links = [{json.dumps(wheels)}]
environments = [{json.dumps(here)}]
{sources}"""


def write_tar(file: Path, top: str, members: dict[Path, Path | bytes]) -> None:
    """Write a tar file without owners or times. It is uncompressed, since wheels are zipped."""
    partial = file.with_name(f".{file.name}.partial")
    try:
        with tarfile.open(partial, "w") as archive:
            for name, member in sorted(members.items()):
                info = tarfile.TarInfo(Path(top, name).as_posix())
                info.size = member.stat().st_size if isinstance(member, Path) else len(member)
                if isinstance(member, Path) and os.access(member, os.X_OK):
                    info.mode = 0o755
                with (
                    member.open("rb") if isinstance(member, Path) else io.BytesIO(member) as content
                ):
                    archive.addfile(info, content)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)

"""One resolution by uv, in a scratch folder, so that a failure leaves the project as it was."""

import dataclasses
import tempfile
import tomllib
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.machine import canonical_name
from pinfold.project.lab.pinning import build_requirements, cached_stand_in
from pinfold.project.locks.lock import GROUP_PREFIX, Lock, Locked
from pinfold.project.locks.manifest import manifest_for
from pinfold.project.packages.index import file_name
from pinfold.project.packages.platforms import HERE
from pinfold.project.project import MANIFEST, Project
from pinfold.tools import uv, uv_or_fail


@dataclass(frozen=True)
class Candidate:
    packages: frozenset[Locked] = frozenset()
    files: dict[str, dict[str, str | None]] = dataclasses.field(default_factory=dict)
    """Each file's name and hash (None if its source gives none), by `name==version`."""
    needs: dict[str, set[str]] = dataclasses.field(default_factory=dict)
    failure: str = ""


def attempt(
    project: Project,
    held: Sequence[Locked],
    accelerators: Collection[str],
    assumed: Collection[Locked] = (),
) -> Candidate:
    """Resolve with the `held` versions, taking `assumed` packages to exist and need nothing."""
    with tempfile.TemporaryDirectory(prefix="pinfold-lock-") as scratch:
        folder = Path(scratch)
        for package in assumed:
            _write_placeholder(folder, package)
        extras = _write_manifest(project, folder, held, accelerators)
        result = uv(folder, "lock", "--python", project.interpreter)
        if result.returncode:
            return Candidate(failure=result.stderr.strip())
        options = {name: f"--extra={name}" for name in extras}
        groups = project.setting("dependency-groups") or {}
        options |= {GROUP_PREFIX + name: f"--group={name}" for name in groups}
        base = set(_export(project, folder))
        added = {
            package.for_extra(extra)
            for extra, option in options.items()
            for package in set(_export(project, folder, option)) - base
        }
        entries = tomllib.loads((folder / "uv.lock").read_text("utf-8"))["package"]
        return Candidate(frozenset(base | added), _files(entries), _needs(entries))


def _write_manifest(
    project: Project, folder: Path, held: Sequence[Locked], accelerators: Collection[str]
) -> list[str]:
    """Write the scratch manifest, and return the names of its non-empty extras.

    The accelerators are extras in it, so that one set of versions suits them and the rest.
    """
    import tomlkit

    manifest: dict[str, Any] = tomllib.loads(manifest_for(project, held))
    extras = manifest["project"].setdefault("optional-dependencies", {})
    extras |= {name: project.accelerators[name] for name in accelerators}
    settings = manifest["tool"]["uv"]
    links = [link if "://" in link else project.folder / link for link in settings["find-links"]]
    settings["find-links"] = [
        str(link) for link in (folder, *links) if isinstance(link, str) or link.exists()
    ]
    # With all platforms in one entry, uv would accept a version that has no wheel for this one.
    settings.setdefault("required-environments", [HERE.marker])
    lab = build_requirements(project)
    for name, source in settings.get("sources", {}).items():
        if (name := canonical_name(name)) in lab:  # Its own stand-in is written only with the lock.
            source["path"] = str(cached_stand_in(project.folder, name, lab[name]))
        elif isinstance(source, dict) and "path" in source:
            source["path"] = str(project.folder / source["path"])
    (folder / MANIFEST).write_text(tomlkit.dumps(manifest), "utf-8")
    return [name for name, requirements in extras.items() if requirements]


def _write_placeholder(folder: Path, package: Locked) -> None:
    """Write a metadata-only wheel, so that uv can check whether a locked version still fits."""
    stem = f"{package.name.replace('-', '_')}-{package.version}"
    metadata = f"Metadata-Version: 2.1\nName: {package.name}\nVersion: {package.version}\n"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)


def _export(project: Project, folder: Path, *chosen: str) -> tuple[Locked, ...]:
    options = ["--frozen", "--no-header", "--no-annotate", "--no-emit-local", "--no-emit-project"]
    options += ["--no-emit-package", "pinfold", *chosen]
    options += ["--python", project.interpreter]
    text = uv_or_fail(folder, "export the lock", "export", *options)
    return Lock.parse(text, "uv's export").packages


def _needs(entries: list[dict[str, Any]]) -> dict[str, set[str]]:
    """Return each package's dependencies, with those of its requested extras (all uv lists)."""
    needs: dict[str, set[str]] = {}
    for entry in entries:
        groups = [entry.get("dependencies", []), *entry.get("optional-dependencies", {}).values()]
        needs.setdefault(entry["name"], set()).update(d["name"] for group in groups for d in group)
    return needs


def _files(entries: list[dict[str, Any]]) -> dict[str, dict[str, str | None]]:
    return {
        f"{entry['name']}=={entry.get('version')}": {
            file_name(file.get("url") or file.get("path", "")): file.get("hash")
            for file in [*entry.get("wheels", []), *filter(None, [entry.get("sdist")])]
        }
        for entry in entries
    }

"""`pinfold lock`: resolve with uv, and write the lock and the manifest's generated block."""

import dataclasses
import datetime
import json
import re
import sys
import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pinfold.pins.lock import Lock, Locked
from pinfold.pins.project import LOCK, MANIFEST, Project, canonical_name, parse_toml
from pinfold.pins.tools import uv, uv_or_fail
from pinfold.spec.errors import InputError, PinfoldError, list_choices
from pinfold.store.location import Location

_BEGIN = "# Written by `pinfold lock`, so that `uv run` resolves to requirements.lock. Do not edit."
_BLOCK = re.compile(rf"(?ms)^{re.escape(_BEGIN)}\n.*?^constraint-dependencies = \[$.*?^\]\n?")
_UV_TABLE = re.compile(r"(?ms)^\[tool\.uv\][^\n]*\n.*?(?=\n*^\[|\n*\Z)")


@dataclass(frozen=True)
class Resolution:
    """A project's new manifest and lock, not yet written."""

    project: Project
    manifest: str
    lock: Lock
    previous: Lock

    @property
    def changed(self) -> bool:
        same_packages = self.lock.packages == self.previous.packages
        same_requests = self.previous.requested in (None, self.lock.requested)
        return not (same_packages and same_requests and self.manifest == self.project.text)

    def write(self, folder: Path) -> None:
        Location.parse(folder / LOCK).write(str(self.lock).encode())
        Location.parse(folder / MANIFEST).write(self.manifest.encode())
        # uv would prefer what the derived lock holds, and trust the old pin's dependencies in it.
        (folder / "uv.lock").unlink(missing_ok=True)


def resolve(
    project: Project,
    manifest: str | None = None,
    upgrade: Collection[str] = (),
    upgrade_all: bool = False,
    exact: Mapping[str, str] | None = None,
    previous: Lock | None = None,
) -> Resolution:
    """Lock a project, or a changed manifest for it, moving as few versions as will do.

    `exact` gives packages in `upgrade` a version, where the newest is not wanted.
    """
    manifest = project.text if manifest is None else manifest
    changed = Project(project.folder, manifest, parse_toml(manifest, project.folder / MANIFEST))
    previous = previous or _previous_lock(project)
    wanted = [Locked(name, version, "", ()) for name, version in (exact or {}).items()]
    released = {canonical_name(name) for name in upgrade}
    for name in released - set(previous.versions):
        choices = list_choices(name, previous.versions)
        raise InputError(f"{project.name} does not lock {name!r}. {choices}")
    held = [] if upgrade_all else [p for p in previous.packages if p.name not in released]
    now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    cutoff = str(project.setting("tool", "uv", "exclude-newer") or now)
    if upgrade_all or released:
        cutoff = now
    while True:
        lock, failure = _resolve_in_scratch(
            changed, _with_block(manifest, cutoff, held + wanted, project)
        )
        if lock:
            text = _with_block(manifest, cutoff, lock.packages, project)
            return Resolution(project, text, lock, previous)
        blamed = {canonical_name(word) for word in re.findall(r"\w[\w.-]*\w", failure)}
        still_held = [package for package in held if package.name not in blamed]
        if "No solution found" not in failure:
            raise PinfoldError(f"uv could not lock {project.name}:\n{failure}")
        if cutoff == now and still_held == held:
            raise InputError(f"The dependencies of {project.name} cannot be met:\n{failure}")
        cutoff, held = now, still_held


def moved_packages(before: Lock, after: Lock) -> dict[str, list[str | None]]:
    old, new = before.versions, after.versions
    return {n: [old.get(n), new.get(n)] for n in sorted(old | new) if old.get(n) != new.get(n)}


def constraints(packages: Iterable[Locked]) -> list[str]:
    """Exact versions. Only a package that is locked at several needs markers."""
    lock = Lock(tuple(package for package in packages if not package.from_url))
    versions = lock.versions
    lines = {
        f"{p.name}=={p.version}" + (f" ; {p.marker}" if "," in versions[p.name] else "")
        for p in lock.packages
    }
    return sorted(lines, key=lambda line: line.split("=="))


def with_absolute_sources(project: Project, manifest: str) -> str:
    """The manifest as it must read in another folder."""
    for source in (project.setting("tool", "uv", "sources") or {}).values():
        if isinstance(source, dict) and isinstance(path := source.get("path"), str):
            absolute = json.dumps(str(project.folder / path), ensure_ascii=False)
            pattern = rf"""(\bpath\s*=\s*)["']{re.escape(path)}["']"""
            manifest = re.sub(pattern, r"\1" + absolute.replace("\\", r"\\"), manifest)
    return manifest


def _previous_lock(project: Project) -> Lock:
    """The lock; if it is missing or broken, the versions that the manifest still holds."""
    try:
        return Lock.read(project.folder)
    except InputError as error:
        if "newer pinfold" in str(error):
            raise
    generated = _BLOCK.search(project.text)
    lines = project.setting("tool", "uv", "constraint-dependencies") if generated else []
    return Lock.parse("\n".join(lines), str(project.folder / MANIFEST))


def _with_block(manifest: str, cutoff: str, packages: Iterable[Locked], project: Project) -> str:
    lines = "".join(f"    {json.dumps(line)},\n" for line in constraints(packages))
    block = f'{_BEGIN}\nexclude-newer = "{cutoff}"\nconstraint-dependencies = [\n{lines}]\n'
    if generated := _BLOCK.search(manifest):
        return manifest[: generated.start()] + block + manifest[generated.end() :]
    own = parse_toml(manifest, project.folder / MANIFEST).get("tool", {}).get("uv", {})
    if taken := {"exclude-newer", "constraint-dependencies"} & set(own):
        raise InputError(
            f"`pinfold lock` writes {' and '.join(sorted(taken))} itself. Remove that from "
            f"{project.folder / MANIFEST}, and state any bounds in its dependencies."
        )
    if table := _UV_TABLE.search(manifest):
        before, after = manifest[: table.end()].rstrip("\n"), manifest[table.end() :].lstrip("\n")
        return f"{before}\n\n{block}" + (f"\n{after}" if after else "")
    return f"{manifest.rstrip()}\n\n[tool.uv]\n{block}"


def _resolve_in_scratch(project: Project, manifest: str) -> tuple[Lock | None, str]:
    """Away from the project, so that a failure or an interruption leaves it as it was."""
    with tempfile.TemporaryDirectory(prefix="pinfold-lock-") as scratch:
        folder = Path(scratch)
        (folder / MANIFEST).write_text(with_absolute_sources(project, manifest), "utf-8")
        result = uv(folder, "lock", "--python", sys.executable)
        if result.returncode:
            return None, result.stderr.strip()
        packages = set(_export(folder))
        extras = project.setting("project", "optional-dependencies") or {}
        for extra, added in [(name, set(_export(folder, name)) - packages) for name in extras]:
            packages |= {_for_extra(package, extra) for package in added}
    return Lock(tuple(sorted(packages)), project.requested), ""


def _export(folder: Path, extra: str | None = None) -> tuple[Locked, ...]:
    options = ["--frozen", "--no-header", "--no-annotate", "--no-emit-local", "--no-emit-project"]
    options += ["--no-emit-package", "pinfold", *(["--extra", extra] if extra else [])]
    text = uv_or_fail(folder, "export the lock", "export", "--python", sys.executable, *options)
    return Lock.parse(text, "uv's export").packages


def _for_extra(package: Locked, extra: str) -> Locked:
    """Installers read the marker as false, so the file as it stands installs no extra."""
    condition = f"({package.marker}) and " if package.marker else ""
    return dataclasses.replace(package, marker=f"{condition}extra == '{extra}'")

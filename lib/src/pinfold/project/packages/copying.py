"""Moving an experiment's locked files between the index, a package cache and this checkout."""

import concurrent.futures
import functools
import shutil
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pinfold.machine import canonical_name
from pinfold.project.locks.lock import BUILDER, Lock, Locked
from pinfold.project.locks.manifest import wheels_folder
from pinfold.project.packages import index
from pinfold.project.packages.cache import Cached, PackageCache, file_hash, write_checked
from pinfold.project.packages.platforms import PLATFORMS, Platform
from pinfold.project.project import ACCELERATORS, Project
from pinfold.spec.errors import PinfoldError
from pinfold.store.cache import note_use
from pinfold.store.location import Location
from pinfold.tools import uv, uv_or_fail, uv_reason

BUILT = ".built"
"""The folder, beside a cached source archive, that holds the wheel built from the archive."""
_PARALLEL_REQUESTS = 8


@dataclass(frozen=True)
class Need:
    package: Locked
    platform: Platform

    def among(self, cache: PackageCache) -> list[Cached]:
        files = cache.files_of(self.package)
        return [files[name] for name in self.platform.choose(files)]


@dataclass
class Transfer:
    copied: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    """Why each missing package could not be copied, by `name==version`."""


def needs_of(lock: Lock, platform: Platform, accelerators: Collection[str]) -> list[Need]:
    """Return the packages that it takes to start on a platform with no index.

    uv resolves every platform and group in the manifest, also those that it will not install. So a
    package that only another platform has is needed too, as that platform's wheel.
    """
    needs = {BUILDER.pin: Need(BUILDER, platform)}
    for package in lock.packages:
        extra = package.extra or ""
        if extra in ACCELERATORS:
            candidates = [platform] if extra in accelerators else []
        else:
            candidates = [platform, *PLATFORMS.values()]
        if where := next(
            (candidate for candidate in candidates if candidate.needs(package, extra)), None
        ):
            needs.setdefault(package.pin, Need(package, where))
    return list(needs.values())


class Downloader:
    """A downloader of locked files into this machine's package cache."""

    def __init__(self, project: Project, cache: PackageCache | None = None) -> None:
        self._project = project
        self._cache = cache
        self._own = PackageCache.on_this_machine()
        self._outage: PinfoldError | None = None

    def fetch(self, need: Need) -> list[Cached]:
        # What this machine happens to hold may suit only some machines of a named platform.
        files = self._intact(need) if not need.platform.target else []
        if not files and self._cache:
            files = [
                self._keep(f.name, f.hash, f.location.download) for f in need.among(self._cache)
            ]
        try:
            files = files or [self._download(file) for file in self.listed(need)]
        except PinfoldError:
            if not (files := self._intact(need) or self._pulled(need)):
                raise
        for file in files:
            note_use(Path(file.location.path).parent)
        return files

    def listed(self, need: Need) -> list[index.Listed]:
        """Return the index's files for a package. Raise if none has a locked hash."""
        if need.package.from_url:
            raise PinfoldError("It comes from a URL, and not from an index.")
        if self._outage:  # Each try would take uv many seconds.
            raise self._outage
        try:
            listed = index.list_files(self._project, need.package, need.platform)
        except index.IndexUnreachableError as error:
            self._outage = error
            raise
        locked = {file.name: file for file in listed if file.hash in need.package.hashes}
        names = need.platform.choose(locked)
        has_wheels = need.platform.suitable(file.name for file in listed)
        if has_wheels and not need.platform.suitable(names):
            raise PinfoldError("The index has it only with hashes that are not locked.")
        if not names:
            raise PinfoldError("The index refuses it, or no longer has it.")
        return [locked[name] for name in names]

    def _intact(self, need: Need) -> list[Cached]:
        return [file for file in need.among(self._own) if _has_hash(file.location.path, file.hash)]

    def _download(self, file: index.Listed) -> Cached:
        return self._keep(file.name, file.hash, functools.partial(index.download, file))

    def _pulled(self, need: Need) -> list[Cached]:
        """Cache the wheels from an earlier `pull`, which may be the last copies."""
        files = {
            file.name: file
            for file in wheels_folder(self._project.folder).glob("*.whl")
            if canonical_name(file.name.partition("-")[0]) == need.package.name
            and file_hash(file) in need.package.hashes
        }
        chosen = [files[name] for name in need.platform.choose(files)]
        return [
            self._keep(file.name, file_hash(file), functools.partial(shutil.copyfile, file))
            for file in chosen
        ]

    def _keep(self, name: str, hash: str, write: Callable[[Path], object]) -> Cached:
        kept = self._own.place(name, hash)
        if not _has_hash(kept.location.path, hash):
            write_checked(write, Path(kept.location.path), hash, "Its source has another file.")
        return kept


def _has_hash(file: Path | str, hash: str) -> bool:
    return Path(file).exists() and file_hash(Path(file)) == hash


def push(project: Project, needs: Sequence[Need], cache: PackageCache) -> Transfer:
    downloader, transfer = Downloader(project), Transfer()
    held = {need: need.among(cache) for need in needs}

    def copy(need: Need) -> None:
        present = [file.name for file in held[need]]
        transfer.present += present
        # A wheel that was pushed for one machine may not suit all machines of its platform.
        if present and (not need.platform.target or present[0].endswith("-none-any.whl")):
            return
        try:
            files = downloader.fetch(need)
        except PinfoldError:
            if present:
                return
            raise
        for file in (file for file in files if file.name not in present):
            cache.place(file.name, file.hash).location.upload(Path(file.location.path))
            transfer.copied.append(file.name)

    transfer.missing = for_each(needs, copy)
    return transfer


def pull(project: Project, needs: Sequence[Need], cache: PackageCache) -> Transfer:
    """Copy cached files into the wheels folder, which uv searches beside the index."""
    folder, transfer = wheels_folder(project.folder), Transfer()
    held = {need: need.among(cache) for need in needs}

    def copy(need: Need) -> None:
        if not held[need]:
            raise PinfoldError("It is not in the cache. Push it there.")
        for file in held[need]:
            target = folder / file.name
            if _has_hash(target, file.hash):
                transfer.present.append(file.name)
            else:
                file.copy_to(target)
                transfer.copied.append(file.name)

    transfer.missing = for_each(needs, copy)
    return transfer


def collect_wheels(
    project: Project, needs: Sequence[Need], cache: PackageCache | None
) -> list[Path]:
    """Return a local wheel of each package for this machine, built from source if need be."""
    downloader = Downloader(project, cache)
    wheels: list[Path] = []

    def collect(need: Need) -> None:
        file = Path(downloader.fetch(need)[0].location.path)
        built = file.with_name(BUILT)
        if file.suffix != ".whl" and not built.exists():
            with Location.parse(built).building() as folder:
                uv_or_fail(folder, f"build {file.name}", "build", "--wheel", "-o.", str(file))
        wheels.append(file if file.suffix == ".whl" else next(built.glob("*.whl")))

    if missing := for_each(needs, collect):
        raise PinfoldError("\n".join(["Some packages cannot be had:", *describe_missing(missing)]))
    return wheels


def resolve_without_index(project: Project) -> None:
    """Derive `uv.lock` from the pulled files, so that uv keeps to it and queries no index."""
    derived = project.folder / "uv.lock"
    earlier = derived.read_bytes() if derived.exists() else None
    derived.unlink(missing_ok=True)
    result = uv(project.folder, "lock", "--no-index", "--python", sys.executable)
    if result.returncode:
        if earlier is not None:
            derived.write_bytes(earlier)
        raise PinfoldError(f"{project.name} still needs an index: {uv_reason(result.stderr)}")


def check(project: Project, needs: Sequence[Need], cache: PackageCache | None) -> dict[str, str]:
    """Return the packages that are in neither the cache nor the index, each with the reason.

    The index is queried only for what the cache lacks.
    """
    uncached = [need for need in needs if not (cache and need.among(cache))]
    return for_each(uncached, Downloader(project).listed)


def for_each(needs: Sequence[Need], action: Callable[[Need], object]) -> dict[str, str]:
    """Run an action on every package, even if some fail. Return failures by `name==version`."""

    def attempt(need: Need) -> str | None:
        try:
            action(need)
        except PinfoldError as error:
            return str(error)
        return None

    pool = concurrent.futures.ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        failures = zip(needs, pool.map(attempt, needs), strict=True)
        return {need.package.pin: why for need, why in failures if why}
    finally:
        pool.shutdown(cancel_futures=True)


def describe_missing(missing: dict[str, str]) -> list[str]:
    """Return a line for each reason, naming the packages that are missing for it."""
    reasons = dict.fromkeys(missing.values())
    return [f"{', '.join(p for p in missing if missing[p] == why)}: {why}" for why in reasons]

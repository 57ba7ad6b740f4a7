"""Keeping the files of tools and second environments in a package cache, or with an experiment."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pinfold.project.locks.lock import Lock
from pinfold.project.locks.manifest import wheels_folder
from pinfold.project.packages.cache import PackageCache, file_hash
from pinfold.project.packages.copying import Need, Transfer
from pinfold.project.packages.platforms import Platform
from pinfold.project.programs.conda import Conda, CondaFile, files_of, tools_in
from pinfold.project.programs.environments import checked_lock_of, python_version_of
from pinfold.spec.errors import PinfoldError


def environment_needs(folder: Path, lock: Lock, platform: Platform) -> Iterator[Need]:
    """Yield the packages that an experiment's second environments install on a platform."""
    for name, entry in lock.entries.get("environments", {}).items():
        target = dataclasses.replace(platform, python=python_version_of(entry))
        packages = checked_lock_of(folder, name, entry).packages
        yield from (Need(package, target) for package in packages if platform.needs(package))


def conda_files(lock: Lock, platform: Platform) -> list[CondaFile]:
    """Return the conda files that are locked for a platform, each once."""
    files = (file for _, tool in tools_in(lock) for file in files_of(tool, platform.name))
    return list(dict.fromkeys(files))


def push_files(conda: Conda, platform: Platform, cache: PackageCache, transfer: Transfer) -> None:
    for file in conda_files(conda.lock, platform):
        if (place := cache.place(file.name, file.hash).location).exists():
            transfer.present.append(file.name)
            continue
        try:
            place.upload(conda.fetch(file))
            transfer.copied.append(file.name)
        except PinfoldError as error:
            transfer.missing[file.name] = str(error)


def pull_files(conda: Conda, platform: Platform, cache: PackageCache, transfer: Transfer) -> None:
    for file in conda_files(conda.lock, platform):
        target, cached = wheels_folder(conda.near) / file.name, cache.place(file.name, file.hash)
        if target.exists() and file_hash(target) == file.hash:
            transfer.present.append(file.name)
        elif cached.location.exists():
            cached.copy_to(target)
            transfer.copied.append(file.name)
        else:
            transfer.missing[file.name] = "It is not in the cache. Push it there."


def check_files(conda: Conda, platform: Platform, cache: PackageCache | None) -> dict[str, str]:
    """Return why each file that is in neither the cache nor its channel cannot be had."""
    missing = {}
    for file in conda_files(conda.lock, platform):
        if not (cache and cache.place(file.name, file.hash).location.exists()):
            try:
                with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
                    conda.download(file, Path(scratch, file.name))
            except PinfoldError as error:
                missing[file.name] = str(error)
    return missing

"""Finding a source's files, and naming their content by one digest."""

import contextlib
import glob
import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from pinfold.data.formats import KNOWN, format_of
from pinfold.data.manifest import NAME as MANIFEST
from pinfold.data.manifest import Manifest
from pinfold.data.strays import refuse_copies, refuse_strays
from pinfold.spec.data import Source, has_revision
from pinfold.spec.errors import InputError, PinfoldError, describe_error
from pinfold.store.cache import cache_folder, remembered
from pinfold.store.documents import digest
from pinfold.store.location import Location, Stat, local_stat, remote_stat

_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_infos?|manifest)\.json")
_MANIFEST_LEVELS = 4
_REMEMBER_FROM_BYTES = 16 * 2**20
"""Smaller files are hashed every time: that is quick, and trusts no timestamp."""


@dataclass(frozen=True)
class DataFile:
    location: Location
    format: str
    size: int
    version: str | None
    """Changes whenever the content does, if the file system can tell."""
    raw_name: str | None = None
    """Within its source. It is all that tells a task what a raw file is, so it is content too."""

    def __str__(self) -> str:
        return str(self.location)

    def sha256(self) -> str:
        def read() -> str:
            with reading(self), self.location.open() as file:
                return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()

        if self.version and (self.size >= _REMEMBER_FROM_BYTES or not self.location.local):
            return remembered([str(self), self.size, self.version], read)
        return read()


def files_of(source: Source) -> list[DataFile]:
    """Refuses files that do not look like one data set, unless the source says that they are."""
    files = list_files(source.path, source.raw)
    if not (source.raw or source.all_files):
        refuse_strays(source.path, {str(file): file.size for file in files})
    return files


def list_files(path: str, raw: bool = False) -> list[DataFile]:
    """The data files that a file, folder, glob or URL names, in the order of their names."""
    with reading(path):
        location = Location.parse(path)
        found = find_all(location, hidden=raw)
    if not found:
        raise InputError(f"There is no data at {path}. Check the path.")
    if raw:
        return _raw_files(location, found)
    if list(found) == [location.path]:
        chosen = list(found)
    else:
        root = posixpath.commonpath([location.path, *found])
        chosen = [name for name in sorted(found) if not _is_litter(posixpath.relpath(name, root))]
    if not chosen and Manifest.read(location):
        raise _partly_staged(location)
    unknown = [name for name in chosen if not format_of(name)]
    if unknown or not chosen:
        raise InputError(
            f"Cannot tell the format of {(unknown or sorted(found))[0]}. pinfold reads {KNOWN}. "
            "Rename the file, or pick the data files with a glob such as *.jsonl."
        )
    return [
        DataFile(location.sibling(name), format_of(name) or "", *found[name]) for name in chosen
    ]


def _raw_files(folder: Location, found: dict[str, Stat]) -> list[DataFile]:
    if not all(path.startswith(f"{folder.path}/") for path in found):
        raise InputError(f"Raw data must be a folder, and {folder} is none. Put it in one.")
    names = {posixpath.relpath(path, folder.path): path for path in sorted(found)}
    if MANIFEST in names and Manifest.read(folder):
        del names[MANIFEST]
    return [
        DataFile(folder.sibling(path), "raw", *found[path], name)
        for name, path in names.items()
        if posixpath.basename(name) != ".DS_Store"
    ]


def find_all(location: Location, hidden: bool = False) -> dict[str, Stat]:
    """The size and version of every file, data or not, by path."""
    return _find_remote(location) if location.fs else _find_local(location.path, hidden)


def content_digest(source: Source) -> str:
    """Names a source's content, wherever its files lie and whatever they are called."""
    value = digest(source.path) if has_revision(source.path) else _digest_of_listing(source)
    if source.sha256 not in (None, value):
        raise InputError(
            f"The data at {source.path} has changed: its sha256 is {value}, but the experiment "
            f"expects {source.sha256}. Restore the files, or update the source's sha256."
        )
    if source.tokens or source.pairs or source.raw:
        _last_digest(source).write(value.encode())
    return value


def require_unchanged(source: Source, expected: str) -> None:
    """After reading: what is cached under a digest must have come from that content."""
    if content_digest(source) != expected:
        raise InputError(f"{source.path} changed while it was read. Launch again once it is whole.")


def digest_of_files(hashes: Iterable[tuple[DataFile, str]]) -> str:
    return digest([[file.raw_name or file.format, sha256] for file, sha256 in hashes])


def digest_without_reading(source: Source) -> str | None:
    """A source's digest if it is declared, fixed by a revision, or was read here before."""
    if has_revision(source.path):
        return digest(source.path)
    memo = _last_digest(source)
    return source.sha256 or (memo.read().decode() if memo.exists() else None)


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Turn a file system's or a decoder's own error into one that names the file."""
    try:
        yield
    except PinfoldError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read {what}: {describe_error(error)}") from error


def _digest_of_listing(source: Source) -> str:
    """Raw data can be a million small files, so it is remembered as a whole."""
    path, files = source.path, files_of(source)
    is_large = source.raw and sum(file.size for file in files) >= _REMEMBER_FROM_BYTES
    if is_large and all(file.version for file in files):
        listing = [path, *([file.raw_name, file.size, file.version] for file in files)]
        return remembered(listing, lambda: digest_of_files(_hashed(path, files)))
    hashes = list(_hashed(path, files))
    if not (source.raw or source.all_files):
        refuse_copies({str(file): sha256 for file, sha256 in hashes if file.size})
    return digest_of_files(hashes)


def _hashed(path: str, files: list[DataFile]) -> Iterator[tuple[DataFile, str]]:
    folder, manifest = _manifest_above(files)
    if manifest and not manifest.complete:
        raise _partly_staged(folder)
    within = Location.parse(path).path + "/"
    present = {file.location.path for file in files}
    for name in manifest.files if manifest else ():
        if (lost := folder / name).path.startswith(within) and lost.path not in present:
            raise InputError(f"{lost} was staged, and has gone. Run `pinfold stage` again.")
    for file in files:
        name = posixpath.relpath(file.location.path, folder.path)
        staged = manifest and manifest.vouches_for(name, file.size, file.version)
        yield file, staged or file.sha256()


def _partly_staged(folder: Location) -> InputError:
    return InputError(f"{folder} is only partly staged. Run the same `pinfold stage` again.")


def _manifest_above(files: list[DataFile]) -> tuple[Location, Manifest | None]:
    """A source may be a split inside a staged folder."""
    common = posixpath.commonpath([posixpath.dirname(file.location.path) for file in files])
    folder = files[0].location.sibling(common)
    # A web server has no folders to look in.
    for _ in range(0 if str(folder).startswith("http") else _MANIFEST_LEVELS):
        # We may have leave to read the data, and not what lies above it.
        with contextlib.suppress(OSError):
            if manifest := Manifest.read(folder):
                return folder, manifest
        if "/" not in folder.path.strip("/"):
            break
        folder = folder.sibling(posixpath.dirname(folder.path))
    return folder, None


def _last_digest(source: Source) -> Location:
    return Location.parse(cache_folder("hashes") / digest(source.path))


def _find_local(path: str, hidden: bool) -> dict[str, Stat]:
    # The longest part that exists is taken as it is, so a clone may lie in a folder named `[x]`.
    base = next(part for part in (Path(path), *Path(path).parents) if part.exists())
    pattern = os.path.join(glob.escape(str(base)), os.path.relpath(path, base))
    found: dict[str, Stat] = {}
    for match in [path] if base == Path(path) else glob.glob(pattern, recursive=True):
        inside = glob.glob(
            os.path.join(glob.escape(match), "**"), recursive=True, include_hidden=hidden
        )
        for name in (name for name in [match, *inside] if os.path.islink(name)):
            if not os.path.exists(name):
                raise InputError(f"{name} is a link to a missing file. Restore or remove it.")
        for name in filter(os.path.isfile, [match, *inside]):
            found[name] = local_stat(name)
    return found


def _find_remote(location: Location) -> dict[str, Stat]:
    fs = location.fs
    fs.invalidate_cache()
    entries: dict[str, dict[str, Any]]
    # As on disk, a name that exists is taken as it is, brackets and all.
    if glob.has_magic(location.path) and ("*" in location.path or not location.exists()):
        entries = fs.glob(location.path, detail=True)
    elif format_of(location.path) and fs.isfile(location.path):
        entries = {location.path: fs.info(location.path)}
    else:
        entries = fs.find(location.path, detail=True)
    return {name: remote_stat(i) for name, i in entries.items() if i["type"] == "file"}


def _is_litter(relative: str) -> bool:
    """What lies beside data without being data: hidden files, `_SUCCESS`, a README."""
    parts = relative.lower().split("/")
    hidden = any(part.startswith(".") and part != "." for part in parts)
    marker = parts[-1].startswith("_") and not format_of(relative)
    return hidden or marker or bool(_NOT_DATA.fullmatch(parts[-1]))

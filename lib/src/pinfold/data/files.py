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

from pinfold.data.manifest import NAME as MANIFEST
from pinfold.data.manifest import Manifest
from pinfold.spec.data import Source, has_revision
from pinfold.spec.errors import InputError, PinfoldError, describe_error
from pinfold.store.cache import cache_folder
from pinfold.store.documents import digest
from pinfold.store.location import Location

_FORMATS = {
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".txt": "text",
    ".text": "text",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_KNOWN = "Parquet (.parquet), JSON lines (.jsonl) and text (.txt), the last two also as .gz or .zst"
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_infos?|manifest)\.json")
_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "xet_hash", "mtime", "modify")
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
        memo = Location.parse(cache_folder("hashes") / digest([str(self), self.size, self.version]))
        worth_remembering = self.size >= _REMEMBER_FROM_BYTES or not self.location.local
        if self.version and memo.exists():
            return memo.read().decode()
        with reading(self), self.location.open() as file:
            value = hashlib.file_digest(cast(Any, file), "sha256").hexdigest()
        if self.version and worth_remembering:
            memo.write(value.encode())
        return value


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
    unknown = [name for name in chosen if not _format_of(name)]
    if unknown or not chosen:
        raise InputError(
            f"Cannot tell the format of {(unknown or sorted(found))[0]}. pinfold reads {_KNOWN}. "
            "Rename the file, or pick the data files with a glob such as *.jsonl."
        )
    return [
        DataFile(location.sibling(name), _format_of(name) or "", *found[name]) for name in chosen
    ]


def _raw_files(folder: Location, found: dict[str, tuple[int, str | None]]) -> list[DataFile]:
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


def find_all(location: Location, hidden: bool = False) -> dict[str, tuple[int, str | None]]:
    """The size and version of every file, data or not, by path."""
    return _find_remote(location) if location.fs else _find_local(location.path, hidden)


def content_digest(source: Source) -> str:
    """Names a source's content, wherever its files lie and whatever they are called."""
    if has_revision(source.path):
        value = digest(source.path)
    else:
        value = _digest_of_listing(source.path, list_files(source.path, source.raw), source.raw)
    if source.sha256 not in (None, value):
        raise InputError(
            f"The data at {source.path} has changed: its sha256 is {value}, but the experiment "
            f"expects {source.sha256}. Restore the files, or update the source's sha256."
        )
    if source.tokens or source.pairs or source.raw:
        _last_digest(source).write(value.encode())
    return value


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


def _digest_of_listing(path: str, files: list[DataFile], raw: bool) -> str:
    """Raw data can be a million small files, so it is remembered as a whole."""
    is_large = raw and sum(file.size for file in files) >= _REMEMBER_FROM_BYTES
    if not (is_large and all(file.version for file in files)):
        return digest_of_files(_hashed(path, files))
    listing = digest([path, *([file.raw_name, file.size, file.version] for file in files)])
    memo = Location.parse(cache_folder("hashes") / listing)
    if not memo.exists():
        memo.write(digest_of_files(_hashed(path, files)).encode())
    return memo.read().decode()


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


def _find_local(path: str, hidden: bool) -> dict[str, tuple[int, str | None]]:
    # The longest part that exists is taken as it is, so a clone may lie in a folder named `[x]`.
    base = next(part for part in (Path(path), *Path(path).parents) if part.exists())
    pattern = os.path.join(glob.escape(str(base)), os.path.relpath(path, base))
    found: dict[str, tuple[int, str | None]] = {}
    for match in [path] if base == Path(path) else glob.glob(pattern, recursive=True):
        inside = glob.glob(
            os.path.join(glob.escape(match), "**"), recursive=True, include_hidden=hidden
        )
        for name in (name for name in [match, *inside] if os.path.islink(name)):
            if not os.path.exists(name):
                raise InputError(f"{name} is a link to a missing file. Restore or remove it.")
        for name in filter(os.path.isfile, [match, *inside]):
            stat = os.stat(name)
            found[name] = (stat.st_size, f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_ctime_ns}")
    return found


def _find_remote(location: Location) -> dict[str, tuple[int, str | None]]:
    fs = location.fs
    fs.invalidate_cache()
    entries: dict[str, dict[str, Any]]
    # As on disk, a name that exists is taken as it is, brackets and all.
    if glob.has_magic(location.path) and ("*" in location.path or not location.exists()):
        entries = fs.glob(location.path, detail=True)
    elif _format_of(location.path) and fs.isfile(location.path):
        entries = {location.path: fs.info(location.path)}
    else:
        entries = fs.find(location.path, detail=True)
    return {name: size_and_version(i) for name, i in entries.items() if i["type"] == "file"}


def size_and_version(info: dict[str, Any]) -> tuple[int, str | None]:
    return info["size"] or 0, next((str(info[k]) for k in _VERSION_KEYS if info.get(k)), None)


def _format_of(name: str) -> str | None:
    stem, suffix = posixpath.splitext(name.lower())
    return _FORMATS.get(posixpath.splitext(stem)[1] if suffix in _COMPRESSED else suffix)


def _is_litter(relative: str) -> bool:
    """What lies beside data without being data: hidden files, `_SUCCESS`, a README."""
    parts = relative.lower().split("/")
    hidden = any(part.startswith(".") and part != "." for part in parts)
    marker = parts[-1].startswith("_") and not _format_of(relative)
    return hidden or marker or bool(_NOT_DATA.fullmatch(parts[-1]))

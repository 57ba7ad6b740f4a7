"""Finding a source's files, and naming their content by one digest."""

import contextlib
import glob
import hashlib
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from pinfold.data.sources.file_names import KNOWN, format_of
from pinfold.data.sources.manifest import NAME as MANIFEST
from pinfold.data.sources.manifest import Manifest
from pinfold.data.sources.strays import refuse_copies, refuse_strays
from pinfold.spec.errors import InputError, PinfoldError, describe_error
from pinfold.spec.paths import has_revision
from pinfold.spec.sources import Source
from pinfold.store.cache import cache_folder, remembered, remembered_table
from pinfold.store.documents import digest
from pinfold.store.location import Location, Stat, local_stat, remote_stat, stat_of
from pinfold.store.outages import patient
from pinfold.store.outputs import vouched_hashes

_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_infos?|manifest)\.json")
_BESIDE_SAVED_ARROW = re.compile(r"state\.json|dataset_dict\.json|cache-[0-9a-f_of]+\.arrow")
"""What `datasets` writes into the folder of a saved data set."""
_MANIFEST_LEVELS = 4
_REMEMBER_FROM_BYTES, _REMEMBER_FROM_FILES = 16 * 2**20, 100
"""The least data whose hashes are cached. Hashing less is quick, and trusts no timestamp."""
_HASHING_THREADS = 8
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataFile:
    location: Location
    format: str
    size: int
    version: str | None
    """A tag that changes whenever the content does, if the file system can tell."""
    raw_name: str | None = None
    """A raw file's name in its source. A task knows the file by it, so it counts as content."""
    original: str | None = None
    """The name to show in messages, if this file is a copy."""

    def __str__(self) -> str:
        return self.original or str(self.location)

    def sha256(self) -> str:
        def read() -> str:
            with reading(self), self.location.open() as file:
                return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()

        if self.version and (self.size >= _REMEMBER_FROM_BYTES or not self.location.local):
            return remembered([str(self.location), self.size, self.version], read)
        return read()

    def require_hash(self, sha256: str) -> None:
        """Raise if the file has changed since it was hashed.

        Call this after reading: what is cached under a hash must have come from that content.
        """
        if has_revision(str(self.location)):
            return
        with reading(self):
            now = DataFile(self.location, self.format, *stat_of(self.location))
        is_untouched = self.version and (now.size, now.version) == (self.size, self.version)
        if not is_untouched and now.sha256() != sha256:
            raise InputError(f"{self} changed while it was read. Launch again once it is whole.")


def files_of(source: Source) -> list[DataFile]:
    """Return a source's files. Raise if they are not one data set, unless it says that they are."""
    files = list_files(source.path, source.raw, source.format)
    if not (source.raw or source.all_files):
        refuse_strays(source.path, {str(file): file.size for file in files})
    return files


def list_files(path: str, raw: bool = False, format: str | None = None) -> list[DataFile]:
    """Return the data files that a file, folder, glob or URL names, sorted by name."""
    location, stats = Location.parse(path), _find_some(path, raw)
    if raw:
        return _raw_files(location, stats)
    chosen = list(stats) if list(stats) == [location.path] else _without_litter(location, stats)
    if not chosen and Manifest.read(location):
        raise _partly_staged(location)
    unknown = [name for name in chosen if not format_of(name, format)]
    if unknown or not chosen:
        raise InputError(
            f"Cannot tell the format of {(unknown or sorted(stats))[0]}. pinfold reads {KNOWN}. "
            "Say which it is with the source's format, as in --set data.train.format=csv, or pick "
            "the data files with a glob such as *.jsonl."
        )
    return [
        DataFile(location.sibling(name), format_of(name, format) or "", *stats[name])
        for name in chosen
    ]


def size_of(source: Source) -> int:
    """Return a source's size in bytes, including files that are not data."""
    return sum(size for size, _ in _find_some(source.path, source.raw).values())


def relative_names(files: Sequence[DataFile]) -> list[str]:
    """Return each file's path below the deepest folder that holds them all."""
    paths = [file.location.path for file in files]
    start = os.path.commonprefix(paths).rfind("/") + 1
    return [path[start:] for path in paths]


def _find_some(path: str, hidden: bool) -> dict[str, Stat]:
    with reading(path):
        stats = find_all(Location.parse(path), hidden)
    if not stats:
        raise InputError(f"There is no data at {path}. Check the path.")
    return stats


def _without_litter(location: Location, stats: dict[str, Stat]) -> list[str]:
    start = len(posixpath.commonpath([location.path, min(stats), max(stats)]).rstrip("/")) + 1
    saved = {posixpath.dirname(name) for name in stats if name.endswith("/state.json")}
    saved &= {posixpath.dirname(name) for name in stats if name.endswith(".arrow")}

    def describes_arrow(path: str) -> bool:
        folder, _, name = path.rpartition("/")
        is_near = folder in saved or (saved and name == "dataset_dict.json")
        return bool(is_near and _BESIDE_SAVED_ARROW.fullmatch(name))

    return [
        name for name in sorted(stats) if not (_is_litter(name[start:]) or describes_arrow(name))
    ]


def _raw_files(folder: Location, stats: dict[str, Stat]) -> list[DataFile]:
    if not all(path.startswith(f"{folder.path}/") for path in stats):
        raise InputError(f"Raw data must be a folder, and {folder} is none. Put it in one.")
    names = {posixpath.relpath(path, folder.path): path for path in sorted(stats)}
    if MANIFEST in names and Manifest.read(folder):
        del names[MANIFEST]
    return [
        DataFile(folder.sibling(path), "raw", *stats[path], name)
        for name, path in names.items()
        if posixpath.basename(name) != ".DS_Store"
    ]


def find_all(location: Location, hidden: bool = False) -> dict[str, Stat]:
    """Return the size and version of every file, data or not, by path."""
    return _find_remote(location) if location.fs else _find_local(location.path, hidden)


def content_digest(source: Source) -> str:
    """Return the digest of a source's content, wherever its files lie and whatever their names."""
    value = digest(source.path) if has_revision(source.path) else _digest_of_listing(source)
    if source.sha256 not in (None, value):
        raise InputError(
            f"The data at {source.path} has changed: its sha256 is {value}, but the experiment "
            f"expects {source.sha256}. Restore the files, or update the source's sha256."
        )
    if source.tokens or source.max_tokens or source.pairs or source.raw:
        _last_digest(source).write(value.encode())
    return value


def require_unchanged(source: Source, expected: str) -> None:
    """Raise if a source no longer has the expected digest.

    Call this after reading: what is cached under a digest must have come from that content.
    """
    if content_digest(source) != expected:
        raise InputError(f"{source.path} changed while it was read. Launch again once it is whole.")


def digest_of_files(hashes: Iterable[tuple[DataFile, str]]) -> str:
    return digest([[file.raw_name or file.format, sha256] for file, sha256 in hashes])


def digest_without_reading(source: Source) -> str | None:
    """Return a source's digest if it is declared, fixed by a revision, or was read here before."""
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


def hashed_files(source: Source) -> list[tuple[DataFile, str]]:
    """Return each file with its hash. A file at a hub revision is hashed by its URL, unread."""
    files = files_of(source)
    if has_revision(source.path):
        return [(file, digest(str(file))) for file in files]
    known = _vouched(source.path, files)

    def hash_of(file: DataFile) -> str:
        return known.get(file.location.path) or file.sha256()

    def hash_all(wanted: list[DataFile]) -> list[str]:
        unread = sum(file.size for file in wanted if file.location.path not in known)
        if unread > 2**30 and not wanted[0].location.local:
            text = "Hashing %.1f GiB of %s, once. What `pinfold stage` wrote needs no reading."
            _log.info(text, unread / 2**30, source.path)
        is_slow = any(not file.location.local or file.size > 2**20 for file in wanted)
        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            return list((pool.map if is_slow else map)(hash_of, wanted))

    if _is_remembered([(file.size, file.version) for file in files]):
        by_state = {f"{file} {file.size} {file.version}": file for file in files}
        hashes = remembered_table(source.path, by_state, hash_all)
    else:
        hashes = hash_all(files)
    hashed = list(zip(files, hashes, strict=True))
    if not (source.raw or source.all_files):
        refuse_copies({str(file): sha256 for file, sha256 in hashed if file.size})
    return hashed


def names_digest(source: Source) -> str:
    """Return the digest of the names that a source's files have within it."""
    if has_revision(source.path):
        return digest(source.path)
    return _once_listed("names", source, lambda: digest(relative_names(files_of(source))))


def _digest_of_listing(source: Source) -> str:
    return _once_listed("content", source, lambda: digest_of_files(hashed_files(source)))


def _once_listed(what: str, source: Source, compute: Callable[[], str]) -> str:
    """Return `compute()`, cached for a large source while its files' sizes and versions stay."""
    stats = _find_some(source.path, source.raw)
    if not _is_remembered(list(stats.values())):
        return compute()
    return remembered(
        [what, source.path, source.raw, source.format, source.all_files, stats], compute
    )


def _is_remembered(stats: Sequence[Stat]) -> bool:
    is_large = sum(size for size, _ in stats) >= _REMEMBER_FROM_BYTES
    return (is_large or len(stats) > _REMEMBER_FROM_FILES) and all(version for _, version in stats)


def _vouched(path: str, files: list[DataFile]) -> dict[str, str]:
    """Return the hashes that `pinfold stage` or a node recorded, by path, for unchanged files."""
    folder, manifest = _manifest_above(files)
    if not manifest:
        return vouched_hashes(path, {f.location.path: (f.size, f.version) for f in files})
    if not manifest.complete:
        raise _partly_staged(folder)
    within = Location.parse(path).path + "/"
    present = {file.location.path for file in files}
    for name in manifest.files:
        if (lost := folder / name).path.startswith(within) and lost.path not in present:
            raise InputError(f"{lost} was staged, and has gone. Run `pinfold stage` again.")
    names = {file: posixpath.relpath(file.location.path, folder.path) for file in files}
    staged = {f: manifest.vouches_for(name, f.size, f.version) for f, name in names.items()}
    return {file.location.path: sha256 for file, sha256 in staged.items() if sha256}


def _partly_staged(folder: Location) -> InputError:
    return InputError(f"{folder} is only partly staged. Run the same `pinfold stage` again.")


def _manifest_above(files: list[DataFile]) -> tuple[Location, Manifest | None]:
    """Return the nearest manifest at or above the files, with its folder.

    A source may be a split inside a staged folder.
    """
    common = posixpath.commonpath([posixpath.dirname(file.location.path) for file in files])
    folder = files[0].location.sibling(common)
    # A web server has no folders to look in.
    for _ in range(0 if str(folder).startswith("http") else _MANIFEST_LEVELS):
        # We may have permission to read the data, but not the folders above it.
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
    stats: dict[str, Stat] = {}
    waiting = [path] if base == Path(path) else glob.glob(pattern, recursive=True)
    while waiting:
        name = waiting.pop()
        if os.path.isfile(name):
            stats[name] = local_stat(name)
        elif os.path.isdir(name):
            inside = (child for child in os.listdir(name) if hidden or not child.startswith("."))
            waiting += (f"{name.rstrip('/')}/{child}" for child in inside)
        elif os.path.islink(name) and not os.path.exists(name):
            raise InputError(f"{name} is a link to a missing file. Restore or remove it.")
    return stats


@patient
def _find_remote(location: Location) -> dict[str, Stat]:
    fs = location.fs
    fs.invalidate_cache()
    entries: dict[str, dict[str, Any]]
    # As on disk, a name that exists is taken as it is, brackets and all.
    if glob.has_magic(location.path) and ("*" in location.path or not location.exists()):
        entries = fs.glob(location.path, detail=True)
    elif (format_of(location.path) or not fs.isdir(location.path)) and fs.isfile(location.path):
        entries = {location.path: fs.info(location.path)}
    else:
        entries = fs.find(location.path, detail=True)
    return {name: remote_stat(i) for name, i in entries.items() if i["type"] == "file"}


def _is_litter(relative: str) -> bool:
    """Return whether a file lies beside data without being data: hidden, `_SUCCESS`, a README."""
    parts = relative.lower().split("/")
    hidden = any(part.startswith(".") and part != "." for part in parts)
    marker = parts[-1].startswith("_") and not format_of(relative)
    return hidden or marker or bool(_NOT_DATA.fullmatch(parts[-1]))

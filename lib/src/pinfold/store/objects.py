"""Files that nodes were launched with, each stored under the hash of its content."""

import hashlib
import io
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pinfold.spec.errors import PinfoldError
from pinfold.store.documents import damaged
from pinfold.store.runs import Store

_REFRESH_SECONDS = 3600
_MOST_SINGLE_FILES = 100
_PACKED = "/files.zip"
"""The key of a part that is stored as one zip file. No real file's name starts with a slash."""
_OBJECT_FIX = "Restore it, or delete it and launch a run with the same files."
MAX_STORED_DATA_BYTES = 256 * 2**20
"""The largest source to copy. Larger or remote ones stay put; the id still holds their digest."""


def fetch_files(store: Store, files: Mapping[str, str], folder: Path) -> list[Path]:
    """Write one part of a closure into a folder, checking each file against its hash."""
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for name, content in _contents(store, files):
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise PinfoldError(f"The run's record names a file outside its closure: {name!r}.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        written.append(folder / name)
    return written


def put_files(store: Store | None, files: Mapping[str, Callable[[], bytes]]) -> dict[str, str]:
    """Store one part of a closure, and return its hashes by name.

    Many files are zipped into one object, so that the record stays short.
    """
    if len(files) <= _MOST_SINGLE_FILES:
        return {name: put_object(store, read()) for name, read in files.items()}
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, read in files.items():
            archive.writestr(zipfile.ZipInfo(name), read())
    return {_PACKED: put_object(store, packed.getvalue())}


def _contents(store: Store, files: Mapping[str, str]) -> Iterator[tuple[str, bytes]]:
    if _PACKED not in files:
        yield from ((name, read_object(store, sha256)) for name, sha256 in files.items())
        return
    with zipfile.ZipFile(io.BytesIO(read_object(store, files[_PACKED]))) as archive:
        yield from ((name, archive.read(name)) for name in archive.namelist())


def read_object(store: Store, sha256: str) -> bytes:
    try:
        content = store.object(sha256).read()
    except FileNotFoundError:
        raise PinfoldError(
            f"{store.object(sha256)} is missing. Copy a run with its store's objects/."
        ) from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise damaged(store.object(sha256), "its content does not have its hash", _OBJECT_FIX)
    return content


def put_object(store: Store | None, content: bytes) -> str:
    sha256 = hashlib.sha256(content).hexdigest()
    if store is None:
        return sha256
    # An old copy is written again, so that `pinfold gc` does not take it before a record names it.
    stored = store.object(sha256)
    is_fresh = stored.exists() and time.time() - stored.modified() <= _REFRESH_SECONDS
    if not is_fresh or (
        stored.read() != content if stored.local else stored.size() != len(content)
    ):
        stored.write(content)
    return sha256

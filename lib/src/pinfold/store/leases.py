"""Which cache entries live processes use, so that `pinfold gc` leaves those alone.

A process lists its entries in a file that it keeps locked. The lock is released when the process
ends, however it ends.
"""

import contextlib
import fcntl
import functools
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from pinfold.store.cache import cache_folder, note_use
from pinfold.store.location import Location

_listed: set[Path] = set()


def lease(entry: Path) -> None:
    """Keep a cache entry while this process lives. Call this before checking that it exists."""
    root = cache_folder("")
    if entry not in _listed and entry.is_relative_to(root):
        # A cache that is read-only, or has no locks, is still usable.
        with contextlib.suppress(OSError), _turn():
            print(entry.relative_to(root), file=_own_list(root), flush=True)
            _listed.add(entry)
    note_use(entry)


@contextlib.contextmanager
def empty_cache() -> Iterator[dict[str, str]]:
    """Yield environment variables that give a process an empty cache, on the real one's disk."""
    folder = cache_folder("scratch") / uuid.uuid4().hex
    lease(folder)
    try:
        yield {"PINFOLD_CACHE": str(folder)}
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def exclusive(kind: str, key: str) -> Iterator[Path]:
    """Lease a cache entry and yield its path, under a lock that keeps other processes out."""
    import filelock

    folder = cache_folder(kind) / key
    lease(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        yield folder


def cached_folder(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """Return a folder of the cache, which `fill` fills on first use. It appears whole."""
    with exclusive(kind, key) as folder:
        if not folder.exists():
            with Location.parse(folder).building() as partial:
                fill(partial)
    return folder


def is_leased(entry: Path) -> bool:
    with _turn():
        return _is_among(entry, _leased())


def remove_unless_leased(entry: Path) -> Path | None:
    """Rename an entry unless it is leased, and return its new path to delete outside the lock."""
    with _turn():
        if _is_among(entry, _leased()) or not entry.exists():
            return None
        return entry.rename(entry.with_name(f"removed-{uuid.uuid4().hex}"))


def _is_among(entry: Path, leased: set[Path]) -> bool:
    whole = entry.with_name(entry.name.removesuffix(".partial"))
    return any(whole.is_relative_to(path) or path.is_relative_to(whole) for path in leased)


def _leased() -> set[Path]:
    entries: set[Path] = set()
    for file in cache_folder("leases").glob("*.txt"):
        with file.open(encoding="utf-8") as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                entries |= {cache_folder(name) for name in stream.read().splitlines()}
            else:
                file.unlink()
    return entries


@functools.cache
def _own_list(root: Path) -> IO[str]:
    _leased()  # Sweeps away the lists of processes that have ended.
    file = (root / "leases" / f"{uuid.uuid4().hex}.txt").open("w", encoding="utf-8")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    """Hold the lock on all leases, so that none is taken between a check and a removal."""
    cache_folder("leases").mkdir(parents=True, exist_ok=True)
    with (cache_folder("leases") / "turn.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield

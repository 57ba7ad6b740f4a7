"""Which cache entries live processes use, so that `pinfold gc` leaves those alone.

A process lists its entries in a file that it keeps locked. The lock ends with it, however it ends.
"""

import contextlib
import fcntl
import functools
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pinfold.store.cache import cache_folder, note_use

_listed: set[Path] = set()


def lease(entry: Path) -> None:
    """For as long as this process lives. Call it before looking whether the entry is there."""
    root = cache_folder("")
    if entry not in _listed and entry.is_relative_to(root):
        # A cache that is read-only, or has no locks, still serves.
        with contextlib.suppress(OSError), _turn():
            print(entry.relative_to(root), file=_own_list(root), flush=True)
            _listed.add(entry)
    note_use(entry)


@contextlib.contextmanager
def empty_cache() -> Iterator[dict[str, str]]:
    """The variables with which a process finds nothing cached. It is on the cache's own disk."""
    folder = cache_folder("scratch") / uuid.uuid4().hex
    lease(folder)
    try:
        yield {"PINFOLD_CACHE": str(folder)}
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def exclusive(kind: str, key: str) -> Iterator[Path]:
    """A cache entry's place, leased. No other process is in this block for it meanwhile."""
    import filelock

    folder = cache_folder(kind) / key
    lease(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        yield folder


def is_leased(entry: Path) -> bool:
    with _turn():
        return _is_among(entry, _leased())


def remove_unless_leased(entry: Path) -> Path | None:
    """Moves it out of the way, and returns where to. Deleting it need hold nobody up."""
    with _turn():
        if _is_among(entry, _leased()) or not entry.exists():
            return None
        return entry.rename(entry.with_name(f"removed-{uuid.uuid4().hex}"))


def _is_among(entry: Path, leased: set[Path]) -> bool:
    whole = entry.with_name(entry.name.removesuffix(".partial"))
    return any(whole.is_relative_to(one) or one.is_relative_to(whole) for one in leased)


def _leased() -> set[Path]:
    entries: set[Path] = set()
    for file in cache_folder("leases").glob("*.txt"):
        with file.open(encoding="utf-8") as listed:
            try:
                fcntl.flock(listed, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                entries |= {cache_folder(name) for name in listed.read().splitlines()}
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
    """Nothing is leased between the look at the lists and a removal."""
    cache_folder("leases").mkdir(parents=True, exist_ok=True)
    with (cache_folder("leases") / "turn.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield

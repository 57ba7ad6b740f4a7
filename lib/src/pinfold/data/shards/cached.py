"""Folders that are built once, under the hash of their inputs, in a cache here or in a store."""

import contextlib
import functools
import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from pinfold.data.shards.blocks import SUMMARY, add_checksums, is_whole
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.spec.python_source import fingerprint, parse
from pinfold.store.cache import cache_folder, remembered
from pinfold.store.documents import (
    Document,
    UnreadableError,
    digest,
    read_sealed,
    sealed,
    write_document,
)
from pinfold.store.leases import lease
from pinfold.store.location import Location

CHECKED_AT_ONCE_BYTES = 2**26
"""The most bytes to check up front. More is checked only as it is read, a block at a time."""
_shared: Location | None = None
_log = logging.getLogger(__name__)


def share_through(location: Location) -> None:
    """Back this machine's cache with a shared one: fetch entries from it, and add new ones."""
    global _shared
    _shared = location


def entry_for(kind: str, inputs: object, home: Location | None = None) -> Location:
    """Return the folder for these inputs in `home`, a store's cache, or else in this machine's."""
    return folder_in(home, kind, digest([inputs, code_digest()])[:32])


def folder_in(home: Location | None, kind: str, name: str) -> Location:
    if home:
        return home / kind / name
    lease(cache_folder(kind) / name)
    return Location.parse(cache_folder(kind) / name)


def build_once[S: Mapping[str, Any]](
    kind: str,
    inputs: object,
    build: Callable[[Path], S],
    home: Location | None = None,
    is_current: Callable[[S], bool] = lambda _: True,
    shared_through: Location | None = None,
) -> tuple[Location, S]:
    """Return the folder for these inputs, and the summary that `build` returned when it filled it.

    With `shared_through`, an entry of this machine is also kept in that cache of a store.
    """
    folder = entry_for(kind, inputs, home)
    shared_cache = shared_through or _shared
    shared = shared_cache / kind / folder.name if shared_cache and not home else None

    def found() -> S | None:
        summary = cast(S | None, summary_of(folder))
        return summary if summary is not None and is_current(summary) else None

    if (summary := found()) is not None:
        if shared_through and shared and summary_of(shared, 0) is None:
            with writing_in(shared):
                copy_entry(folder, shared)
        return folder, summary
    with writing_in(folder), _turn(folder):
        if (summary := found()) is not None:
            return folder, summary
        if folder.exists():
            _log.warning("warning: %s is damaged or incomplete, and is built again.", folder)
        if shared and summary_of(shared) is not None:
            copy_entry(shared, folder)
            if summary_of(folder, float("inf")) is not None and (summary := found()) is not None:
                return folder, summary
        with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
            summary = build(Path(scratch))
            publish(Path(scratch), summary, folder)
        if shared:
            copy_entry(folder, shared)
    return folder, summary


def publish(made: Path, summary: Mapping[str, Any], folder: Location) -> None:
    """Upload built files as a cache entry. The summary goes last, since it marks completion."""
    files = sorted(made.iterdir())
    for file in files:
        add_checksums(file)
        (folder / file.name).upload(file)
    sizes = {file.name: file.stat().st_size for file in files}
    write_document(folder / SUMMARY, sealed({"summary": summary, "sizes": sizes}))


def copy_entry(folder: Location, target: Location) -> None:
    with folder.fetched() as files:
        for file in sorted(files.glob("[!.]*"), key=lambda file: file.name == SUMMARY):
            (target / file.name).upload(file)


def summary_of(folder: Location, most_bytes: float = CHECKED_AT_ONCE_BYTES) -> Document | None:
    """Return an entry's summary, or None if the entry is missing or damaged.

    Local files of up to `most_bytes` are read, to verify their checksums.
    """
    with contextlib.suppress(UnreadableError, FileNotFoundError):
        if stored := read_sealed(folder / SUMMARY, ["summary", "sizes", "sha256"]):
            sizes = stored["sizes"]
            present = {name: size for name, (size, _) in folder.listing().items()}
            read = [name for name in sizes if folder.local and sizes[name] <= most_bytes]
            if sizes.items() <= present.items() and all(is_whole(folder / name) for name in read):
                return dict(stored["summary"])
    return None


@contextlib.contextmanager
def writing_in(folder: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PinfoldError(
            f"Cannot write the cache in {str(folder).rpartition('/')[0]}: {describe_error(error)}. "
            "Free some space, or set PINFOLD_CACHE to another folder."
        ) from error


@functools.cache
def code_digest(*patterns: str) -> str:
    """Return the fingerprint of the modules under `data/` that match these patterns, or of all.

    Experiments on different pins share a cache entry only where this is the same.
    """
    package = Path(__file__).parents[1]
    files = [file for pattern in patterns or ["**/*.py"] for file in sorted(package.glob(pattern))]
    texts = {str(file.relative_to(package)): file.read_bytes() for file in files}
    return remembered(
        ["code", hashlib.sha256(b"\0".join(texts.values())).hexdigest()],
        lambda: digest([fingerprint(parse(text, name)) for name, text in texts.items()]),
    )


def _turn(folder: Location) -> contextlib.AbstractContextManager[object]:
    """Return a lock on an entry of this machine's cache.

    Other caches get no lock: two builders write the same bytes there, and neither waits.
    """
    if not (folder.local and folder.local.is_relative_to(cache_folder(""))):
        return contextlib.nullcontext()
    import filelock

    folder.local.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(f"{folder}.lock")

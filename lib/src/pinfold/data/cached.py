"""Folders in the machine's cache that are built once, under the hash of their inputs."""

import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from pinfold.data.blocks import SUMMARY, is_whole, write_checksums
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.store.cache import cache_folder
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

_CHECKED_AT_ONCE_BYTES = 2**26
"""A larger file is checked only as it is read, a block at a time."""
_shared: Location | None = None
_log = logging.getLogger(__name__)


def share_through(location: Location) -> None:
    """From now on, fetch entries from there before building them, and leave new ones there."""
    global _shared
    _shared = location


def build_once(
    kind: str, inputs: object, build: Callable[[Path], Document]
) -> tuple[Path, Document]:
    """The folder for these inputs and the summary that `build` returned when it filled it."""
    folder = cache_folder(kind) / digest([inputs, _code_digest()])[:32]
    lease(folder)
    summary = _summary(folder)
    if summary is None:
        import filelock

        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{folder}.lock"):
                if (summary := _summary(folder)) is None:
                    if folder.exists():
                        _log.warning("warning: %s is damaged, and is built again.", folder)
                    summary = _fetch(folder) or _build(folder, build)
        except OSError as error:
            raise PinfoldError(
                f"Cannot write the cache in {folder.parent}: {describe_error(error)}. "
                "Free some space, or set PINFOLD_CACHE to another folder."
            ) from error
    return folder, summary


def _build(folder: Path, build: Callable[[Path], Document]) -> Document:
    with Location.parse(folder).building() as partial:
        summary = build(partial)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        for name in sizes:
            write_checksums(partial / name)
        stored = sealed({"summary": summary, "sizes": sizes})
        write_document(Location.parse(partial / SUMMARY), stored)
    if _shared:
        # The summary last: with it, the entry counts.
        for file in sorted(folder.iterdir(), key=lambda file: file.name == SUMMARY):
            (_shared / folder.parent.name / folder.name / file.name).upload(file)
    return summary


def _fetch(folder: Path) -> Document | None:
    theirs = _shared and _shared / folder.parent.name / folder.name
    if not theirs or not (theirs / SUMMARY).exists():
        return None
    with Location.parse(folder).building() as partial:
        for name in theirs.names():
            (theirs / name).download(partial / name)
    return _summary(folder, most_bytes=float("inf"))


def _summary(folder: Path, most_bytes: float = _CHECKED_AT_ONCE_BYTES) -> Document | None:
    """None if the folder is missing or damaged: it is then built again."""
    try:
        stored = read_sealed(Location.parse(folder / SUMMARY), ["summary", "sizes", "sha256"])
        if stored and all(
            (folder / name).stat().st_size == size
            and (size > most_bytes or is_whole(Location.parse(folder / name)))
            for name, size in stored["sizes"].items()
        ):
            return dict(stored["summary"])
    except (UnreadableError, OSError):
        pass
    return None


@functools.cache
def _code_digest() -> str:
    """Experiments on different pins share a cache entry only if this package is the same."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()

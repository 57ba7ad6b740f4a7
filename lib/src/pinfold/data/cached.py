"""Folders in the machine's cache that are built once, under the hash of their inputs."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.store.cache import cache_folder, note_use
from pinfold.store.documents import Document, UnreadableError, digest, read_document, write_document
from pinfold.store.location import Location

_SUMMARY = "summary.json"
_shared: Location | None = None


def share_through(location: Location) -> None:
    """From now on, fetch entries from there before building them, and leave new ones there."""
    global _shared
    _shared = location


def build_once(
    kind: str, inputs: object, build: Callable[[Path], Document]
) -> tuple[Path, Document]:
    """The folder for these inputs and the summary that `build` returned when it filled it."""
    folder = cache_folder(kind) / digest([inputs, _code_digest()])[:32]
    summary = _summary(folder)
    if summary is None:
        import filelock

        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{folder}.lock"):
                summary = _summary(folder) or _fetch(folder) or _build(folder, build)
        except OSError as error:
            raise PinfoldError(
                f"Cannot write the cache in {folder.parent}: {describe_error(error)}. "
                "Free some space, or set PINFOLD_CACHE to another folder."
            ) from error
    else:
        note_use(folder)
    return folder, summary


def read_array(file: IO[bytes], dtype: str, start: int, count: int) -> Any:
    """Part of a file of numbers. Unlike a memory map, this leaves nothing resident."""
    import numpy as np

    file.seek(start * np.dtype(dtype).itemsize)
    return np.frombuffer(file.read(count * np.dtype(dtype).itemsize), dtype)


def _build(folder: Path, build: Callable[[Path], Document]) -> Document:
    with Location.parse(folder).building() as partial:
        summary = build(partial)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        write_document(Location.parse(partial / _SUMMARY), {"summary": summary, "sizes": sizes})
    if _shared:
        for name in [*sizes, _SUMMARY]:  # The summary last: with it, the entry counts.
            (_shared / folder.parent.name / folder.name / name).upload(folder / name)
    return summary


def _fetch(folder: Path) -> Document | None:
    theirs = _shared and _shared / folder.parent.name / folder.name
    if not theirs or not (theirs / _SUMMARY).exists():
        return None
    with Location.parse(folder).building() as partial:
        for name in theirs.names():
            (theirs / name).download(partial / name)
    return _summary(folder)


def _summary(folder: Path) -> Document | None:
    """None if the folder is missing or has been tampered with: it is then built again."""
    try:
        stored = read_document(Location.parse(folder / _SUMMARY), ["summary", "sizes"])
        if stored and all((folder / n).stat().st_size == s for n, s in stored["sizes"].items()):
            return dict(stored["summary"])
    except (UnreadableError, OSError):
        pass
    return None


@functools.cache
def _code_digest() -> str:
    """Experiments on different pins share a cache entry only if this package is the same."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()

"""A file that grows while a run lasts, on stores that cannot append too.

On those stores, new content goes into `NAME.parts/`, until the whole file is written at the end.
A part replaces all of the file from its start on, and a later writer's parts come after an earlier
one's. So one write takes a file back to a checkpoint, and a dead worker's late write is harmless.
A writer that took over from another leaves a marker at the end, which voids earlier writers' parts.
"""

import gzip
import io
import os
import re
import tempfile
import threading
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pinfold.store.documents import damaged
from pinfold.store.location import READING_THREADS, Location, Remote, stat_of

_NAME = re.compile(r"(\d+)-(\d+)-(\d+)\.gz")
_MARK = re.compile(r"(\d+)\.done")
_MERGED_PARTS = 50
"""The number of parts that are merged into one. Otherwise a week of training would leave 60,000."""
_READINGS = 5


class _Part(NamedTuple):
    writer: int
    start: int
    end: int

    @property
    def name(self) -> str:
        return f"{self.writer:06}-{self.start:015}-{self.end:015}.gz"


def _parts_among(names: Iterable[str]) -> list[_Part]:
    matches = map(_NAME.fullmatch, names)
    return sorted(_Part(*map(int, match.groups())) for match in matches if match)


def appended(location: Location) -> Location:
    """Return a location that reads an `AppendLog`'s file together with its parts."""
    if isinstance(location, Remote):
        return _RemoteInParts(location.path, location.url, location.connect)
    # A store may have been copied here from a bucket.
    return _InParts(location.path) if os.path.isdir(f"{location.path}.parts") else location


@dataclass(frozen=True)
class _InParts(Location):
    @property
    def whole(self) -> Location:
        return self.sibling(self.path)

    @property
    def folder(self) -> Location:
        return self.sibling(f"{self.path}.parts")

    def file_of(self, part: _Part) -> Location:
        return self.folder / part.name

    def parts(self) -> list[_Part]:
        names = self.folder.names()
        first = max((int(mark[1]) for mark in map(_MARK.fullmatch, names) if mark), default=0)
        return [part for part in _parts_among(names) if part.writer >= first]

    def last_writer(self) -> int:
        return max((int(n[:6]) for n in self.folder.names() if n[:6].isdecimal()), default=0)

    def exists(self) -> bool:
        return bool(self.parts()) or self.whole.exists()

    def size(self) -> int:
        return self._spans(self.parts())[-1][2]

    def open(self) -> BinaryIO:
        return io.BytesIO(self.read()) if self.parts() else self.whole.open()

    def read(self, start: int = 0) -> bytes:
        for _ in range(_READINGS - 1):
            try:
                return self._read(start)
            except FileNotFoundError:  # Its writer has merged some parts since they were listed.
                if not self.exists():
                    raise
        return self._read(start)

    def write(self, content: bytes) -> None:
        self.whole.write(content)
        self._remove_parts()

    def remove(self) -> None:
        self._remove_parts()
        self.folder.remove()
        self.whole.remove()

    def _remove_parts(self) -> None:
        # If this is interrupted, the parts that remain still give the same content.
        for part in _parts_among(self.folder.names()):
            self.file_of(part).remove()

    def _read(self, start: int) -> bytes:
        if not (parts := self.parts()):
            return self.whole.read(start)
        spans = self._spans(parts)
        first = max(0, spans[-1][2] + start) if start < 0 else start

        def content(span: tuple[_Part | None, int, int]) -> bytes:
            part, begin, end = span[0], max(first, span[1]), span[2]
            if begin >= end:
                return b""
            if part is None:
                return self.whole.read_range(begin, end)
            try:
                unpacked = gzip.decompress(self.file_of(part).read())
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise damaged(self.file_of(part), str(error), "Restore it, or delete it.") from None
            return unpacked[begin - part.start : end - part.start]

        with ThreadPoolExecutor(READING_THREADS) as pool:
            return b"".join(pool.map(content, spans))

    def _spans(self, parts: list[_Part]) -> list[tuple[_Part | None, int, int]]:
        """Return the file's byte ranges, each with its part, or None if the plain file holds it."""
        size = stat_of(self.whole)[0] if self.whole.exists() else 0
        spans: list[tuple[_Part | None, int, int]] = [(None, 0, size)]
        for part in parts:
            last, _, end = spans[-1]
            is_merged = last and last.writer == part.writer and part.end <= end
            if part.start > end or is_merged:
                continue
            while spans[-1][1] > part.start:
                spans.pop()
            spans[-1:] = [(*spans[-1][:2], part.start), (part, part.start, part.end)]
        return spans


@dataclass(frozen=True)
class _RemoteInParts(_InParts, Remote):
    pass


class AppendLog:
    """A growing file. Append to `path`, then call `publish` from any thread to make it durable."""

    def __init__(self, location: Location) -> None:
        self._lock = threading.RLock()
        self._remote: _InParts | None = None
        if isinstance(remote := appended(location), _RemoteInParts):
            self._remote, self._spool = remote, tempfile.TemporaryDirectory(prefix="pinfold-")
            self.path = Path(self._spool.name, location.name)
            self._writer = 1 + remote.last_writer()
            self._published = self.path.write_bytes(remote.read() if remote.exists() else b"")
            self._unmerged: list[_Part] = []
        else:
            if isinstance(remote, _InParts):
                remote.write(remote.read() if remote.exists() else b"")
                remote.folder.remove()
            self.path = Path(location.path)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()

    def truncate(self, size: int) -> None:
        """Cut the file to a size. Call this before the first line is appended."""
        os.truncate(self.path, size)
        if self._remote:
            self._send(self._remote, size, size)
        self.publish()

    def publish(self) -> None:
        if not self._remote:
            with self.path.open("rb") as file:
                os.fsync(file.fileno())
            return
        with self._lock:
            if (size := self.path.stat().st_size) > self._published:
                self._unmerged.append(self._send(self._remote, self._published, size))
            if len(self._unmerged) >= _MERGED_PARTS:
                self._send(self._remote, self._unmerged[0].start, size)
                merged, self._unmerged = self._unmerged, []
                for part in merged:
                    self._remote.file_of(part).remove()

    def complete(self) -> None:
        """Publish all that was appended, as one plain file in place of the parts."""
        with self._lock:
            # Parts that survive a crash here must not end before the whole file does.
            if not self._remote or self._remote.parts():
                self.publish()
            if self._remote:
                content = self.path.read_bytes()
                self._remote.write(content)
                if self._writer > 1:
                    (self._remote.folder / f"{self._writer:06}.done").write(b"")
                self._published, self._unmerged = len(content), []

    def _send(self, remote: _InParts, start: int, end: int) -> _Part:
        part, content = _Part(self._writer, start, end), Location(str(self.path))
        remote.file_of(part).write(gzip.compress(content.read_range(start, end), 6, mtime=0))
        self._published = end
        return part

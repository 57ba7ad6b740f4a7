"""Files of numbers, here or in a store. Each block ends in its checksum, so one read checks it."""

import contextlib
import functools
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.store.documents import damaged
from pinfold.store.location import Location

SUMMARY = "summary.json"
"""The file that marks an entry of the cache as complete."""
_BLOCK_BYTES = 2**12
_STORED_BYTES = _BLOCK_BYTES + 4
_CHUNK_BLOCKS = 2**8
_CHUNK_BYTES = _CHUNK_BLOCKS * _STORED_BYTES
_KEPT_CHUNKS, _KEPT_RANGES = 64, 1024
_LONGEST_KEPT_RANGE = 2**16
KEPT_BYTES = _KEPT_CHUNKS * _CHUNK_BYTES
"""The most that a process keeps of a store's files, in chunks and again in ranges."""


def add_checksums(file: Path) -> None:
    plain = file.rename(f"{file}.plain")
    with plain.open("rb") as content, file.open("wb") as stored:
        for number, block in enumerate(iter(lambda: content.read(_BLOCK_BYTES), b"")):
            stored.write(block + _checksum(block, number))
    plain.unlink()


def is_whole(file: Location) -> bool:
    with file.open() as stream:
        chunks = enumerate(iter(lambda: stream.read(_CHUNK_BYTES), b""))
        return all(_content(chunk, n * _CHUNK_BLOCKS) is not None for n, chunk in chunks)


@dataclass(frozen=True)
class ArrayFile:
    """An array in a file, read by ranges. Unlike a memory map, it leaves nothing resident."""

    file: Location
    dtype: str
    """The element type as NumPy writes it, such as `<i8`."""
    in_chunks: bool = False
    """Whether to fetch from a store in large chunks, which pays only if all can be cached."""

    def read(self, start: int, count: int) -> Any:
        import numpy as np

        size = int(self.dtype[2:])
        return np.frombuffer(self.read_bytes(start * size, count * size), self.dtype)

    def read_bytes(self, start: int, count: int | None = None) -> bytes:
        """Return `count` checked bytes from `start`, or by default all up to the end."""
        first, skipped = divmod(start, _BLOCK_BYTES)
        content = None
        with contextlib.suppress(FileNotFoundError):
            if count is None:
                stored = self.file.read(first * _STORED_BYTES)
            else:
                blocks = -(-(skipped + count) // _BLOCK_BYTES) if count else 0
                stored = self._fetch(first * _STORED_BYTES, (first + blocks) * _STORED_BYTES)
            content = _content(stored, first)
        if content is None or (count and len(content) < skipped + count):
            raise self._damaged()
        return content[skipped : None if count is None else skipped + count]

    def _fetch(self, start: int, end: int) -> bytes:
        if start == end:
            return b""
        if self.file.local:
            return self.file.read_range(start, end)
        if not self.in_chunks:
            fetch = _range if end - start <= _LONGEST_KEPT_RANGE else _range.__wrapped__
            return fetch(self.file, start, end)
        first, last = start // _CHUNK_BYTES, (end - 1) // _CHUNK_BYTES
        return b"".join(
            _chunk(self.file, n)[max(0, start - n * _CHUNK_BYTES) : end - n * _CHUNK_BYTES]
            for n in range(first, last + 1)
        )

    def _damaged(self) -> Exception:
        _range.cache_clear()
        _chunk.cache_clear()
        with contextlib.suppress(OSError):
            self.file.sibling(f"{self.file.path.rpartition('/')[0]}/{SUMMARY}").remove()
        fix = "It is in the cache: launch again, and it is built anew."
        return damaged(self.file, "its content is not what was written", fix)


@functools.lru_cache(_KEPT_RANGES)
def _range(file: Location, start: int, end: int) -> bytes:
    return file.read_range(start, end)


@functools.lru_cache(_KEPT_CHUNKS)
def _chunk(file: Location, number: int) -> bytes:
    return file.read_range(number * _CHUNK_BYTES, (number + 1) * _CHUNK_BYTES)


def _content(stored: bytes, first: int) -> bytes | None:
    """Return the content of stored blocks, numbered from `first`, or None if one is damaged."""
    view, starts = memoryview(stored), range(0, len(stored), _STORED_BYTES)
    blocks = [view[at : at + _STORED_BYTES] for at in starts]
    if all(_checksum(block[:-4], n) == block[-4:] for n, block in enumerate(blocks, first)):
        return b"".join(block[:-4] for block in blocks)
    return None


def _checksum(block: bytes | memoryview, number: int) -> bytes:
    """Return a block's CRC, seeded with its number so that a misplaced block fails too."""
    return zlib.crc32(block, number % 2**32).to_bytes(4)

"""Files of numbers in the cache. Each block has a checksum, so a read checks only what it takes."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

from pinfold.store.documents import damaged
from pinfold.store.location import Location

SUMMARY = "summary.json"
"""An entry of the cache counts only while it has this."""
SUFFIX = ".crc32"
_BLOCK_BYTES = 2**12
_CHUNK_BYTES = 2**22


def write_checksums(file: Path) -> None:
    with file.open("rb") as stream, open(f"{file}{SUFFIX}", "wb") as sums:
        sums.writelines(_of_each_chunk(stream))


def is_whole(file: Location) -> bool:
    with file.open() as stream, file.sibling(file.path + SUFFIX).open() as sums:
        return all(sums.read(len(one)) == one for one in _of_each_chunk(stream)) and not sums.read()


class ArrayFile:
    """Unlike a memory map, this leaves nothing resident."""

    def __init__(self, file: Path, dtype: str) -> None:
        import numpy as np

        self._file, self._dtype = file, np.dtype(dtype)
        self._from_bytes = np.frombuffer

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._content, self._sums = (
                stack.enter_context(open(f"{self._file}{suffix}", "rb", buffering=0)).fileno()
                for suffix in ("", SUFFIX)
            )
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def read(self, start: int, count: int) -> Any:
        """Fewer than `count` at the end of the file."""
        size = self._dtype.itemsize
        first, skipped = divmod(start * size, _BLOCK_BYTES)
        blocks = -(-(skipped + count * size) // _BLOCK_BYTES)
        content = os.pread(self._content, blocks * _BLOCK_BYTES, first * _BLOCK_BYTES)
        if _checksums(content) != os.pread(self._sums, 4 * blocks, 4 * first):
            with contextlib.suppress(OSError):
                self._file.with_name(SUMMARY).unlink()
            raise damaged(
                self._file,
                "its content is not what was written",
                "It is in the cache: launch again, and it is built anew.",
            )
        return self._from_bytes(content[skipped : skipped + count * size], self._dtype)


def read_array(file: Path, dtype: str, start: int, count: int) -> Any:
    with ArrayFile(file, dtype) as numbers:
        return numbers.read(start, count)


def _of_each_chunk(stream: IO[bytes]) -> Iterator[bytes]:
    return map(_checksums, iter(lambda: stream.read(_CHUNK_BYTES), b""))


def _checksums(content: bytes) -> bytes:
    view, starts = memoryview(content), range(0, len(content), _BLOCK_BYTES)
    return b"".join(zlib.crc32(view[at : at + _BLOCK_BYTES]).to_bytes(4) for at in starts)

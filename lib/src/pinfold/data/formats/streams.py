"""A file, or a part of one, as text: whatever its compression, byte-order mark or line ends."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
from collections.abc import Iterator
from typing import IO, Any

from pinfold.data.sources.parts import Part
from pinfold.spec.errors import InputError

MAX_DOCUMENT_CHARACTERS = 2**24
_COMPRESSIONS = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<xz>\xfd7zXZ\0)|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P\x90))"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|.\x2a\x4d\x18)",  # A frame, or a skippable one.
    re.DOTALL,
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_FIRST_LINE_BYTES = 2**22


def open_text(stream: IO[bytes]) -> IO[str]:
    """Return a file's text. Its first bytes say whether it is compressed, and how it is encoded."""
    content = io.BufferedReader(_decompressed(stream))
    # Bad bytes are kept as surrogates, so that the error can name their line.
    return io.TextIOWrapper(content, json.detect_encoding(content.peek(4)), "surrogateescape")


def _decompressed(stream: Any) -> Any:
    """Return a stream's content. Its first bytes decide, since browsers unpack a `.gz` in place.

    xopen would not do: it misses the files that pzstd writes, and takes any `BZh` for bzip2.
    """
    stream = io.BufferedReader(stream)
    match (found := _COMPRESSIONS.match(stream.peek(10))) and found.lastgroup:
        case "gzip":
            return gzip.GzipFile(fileobj=stream)
        case "bzip2":
            return bz2.BZ2File(stream)
        case "xz":
            return lzma.LZMAFile(stream)
        case "zstd":
            import pyarrow

            # Unlike the `zstandard` package's reader, this one fails on a file that was cut short.
            return pyarrow.CompressedInputStream(stream, "zstd")
    return stream


def text_of(stream: IO[bytes], part: Part) -> IO[str]:
    """Return the text of a part. A file that cannot be split belongs to its first part."""
    if part.end is None:
        return open_text(stream)
    if not _has_a_row_on_each_line(stream.readline(_FIRST_LINE_BYTES), part.file.format):
        stream.seek(0)
        return io.StringIO() if part.start else open_text(stream)
    end, start = _next_line(stream, part.end), _next_line(stream, part.start)
    window = io.BufferedReader(_Window(stream, end - start), 2**18)
    return io.TextIOWrapper(window, "utf-8", errors="surrogateescape")


def lines_of(text: IO[str], part: Part) -> Iterator[str]:
    """Yield each line with its line end, once its length and its characters have been checked."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARACTERS + 2), ""), 1):
        # Files joined with `cat` have a mark at the start of later lines too.
        line = line.removeprefix("\ufeff")
        check_length(len(line) - line.endswith("\n"), part, number)
        check_text(line, part, number)
        yield line


def check_text(text: str, part: Part, line: int) -> None:
    """Raise InputError if a text, which starts on this line, holds NUL or undecodable bytes."""
    if ("\0" in text or not is_unicode(text)) and (fault := _NOT_TEXT.search(text)):
        where = part.place(line + text.count("\n", 0, fault.start()))
        raise InputError(f"{where}: this is not UTF-8 text. Save it as UTF-8.")


def check_length(characters: int, part: Part, line: int) -> None:
    if characters > MAX_DOCUMENT_CHARACTERS:
        raise InputError(
            f"{part.place(line)}: a line or document may have at most "
            f"{MAX_DOCUMENT_CHARACTERS:,} characters. Split it."
        )


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _has_a_row_on_each_line(first: bytes, format: str) -> bool:
    """Return whether a file that starts with this line can be split at its line ends."""
    is_utf8 = json.detect_encoding(first).startswith("utf-8")
    if not (is_utf8 and first.endswith(b"\n")) or _COMPRESSIONS.match(first):
        return False
    with contextlib.suppress(ValueError, RecursionError):
        return format == "text" or isinstance(json.loads(first), dict)
    return False


def _next_line(stream: IO[bytes], offset: int) -> int:
    """Seek to the first line that starts at this offset or later, and return its offset."""
    stream.seek(max(0, offset - 1))
    while offset and (rest := stream.readline(2**16)) and not rest.endswith(b"\n"):
        pass
    return stream.tell()


class _Window(io.RawIOBase):
    """A stream of at most `size` further bytes of another stream."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._left = stream, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._stream.read(min(len(buffer), self._left))
        buffer[: len(content)] = content
        self._left -= len(content)
        return len(content)

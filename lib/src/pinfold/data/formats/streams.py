"""A file, or a part of one, as text: whatever its compression, byte-order mark or line ends."""

import bz2
import codecs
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
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_COMPRESSIONS = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<xz>\xfd7zXZ\0)|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P\x90))"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|.\x2a\x4d\x18)",  # A frame, or a skippable one.
    re.DOTALL,
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_FIRST_LINE_BYTES = 2**22


def open_text(stream: IO[bytes]) -> IO[str]:
    buffered = io.BufferedReader(_decompressed(stream))
    # Bad bytes are kept as surrogates, so that the error can name their line.
    return io.TextIOWrapper(buffered, _encoding(buffered.peek(4)), errors="surrogateescape")


def text_of(stream: IO[bytes], part: Part) -> IO[str]:
    if part.end is None:
        return open_text(stream)
    if not _has_a_row_on_each_line(stream.readline(_FIRST_LINE_BYTES), part.file.format):
        stream.seek(0)
        return io.StringIO() if part.start else open_text(stream)
    end, start = _next_line(stream, part.end), _next_line(stream, part.start)
    window = io.BufferedReader(_Window(stream, end - start), 2**18)
    return io.TextIOWrapper(window, "utf-8", errors="surrogateescape")


def lines_of(text: IO[str], part: Part) -> Iterator[str]:
    """With their ends."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARACTERS + 2), ""), 1):
        # Files joined with `cat` have a mark at the start of later lines too.
        line = line.removeprefix("\ufeff")
        check_length(len(line) - line.endswith("\n"), part, number)
        check_text(line, part, number)
        yield line


def check_text(text: str, part: Part, line: int) -> None:
    """`line` is the one that the text starts on."""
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


def _encoding(start: bytes) -> str:
    return next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), "utf-8")


def _decompressed(stream: Any) -> Any:
    """Chosen by the first bytes: browsers unpack a `.gz` and leave its name."""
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


def _has_a_row_on_each_line(first: bytes, format: str) -> bool:
    if _COMPRESSIONS.match(first) or _encoding(first) != "utf-8" or not first.endswith(b"\n"):
        return False
    with contextlib.suppress(ValueError, RecursionError):
        return format == "text" or isinstance(json.loads(first), dict)
    return False


def _next_line(stream: IO[bytes], offset: int) -> int:
    """Goes to the first line that starts at this offset or later."""
    stream.seek(max(0, offset - 1))
    while offset and (rest := stream.readline(2**16)) and not rest.endswith(b"\n"):
        pass
    return stream.tell()


class _Window(io.RawIOBase):
    """The next bytes of a stream."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._left = stream, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._stream.read(min(len(buffer), self._left))
        buffer[: len(content)] = content
        self._left -= len(content)
        return len(content)

"""Streaming the documents of one file, each with the line that a message can point to."""

import codecs
import contextlib
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from pinfold.data.files import DataFile, reading
from pinfold.spec.data import Source
from pinfold.spec.errors import InputError, brief, list_choices

MAX_DOCUMENT_CHARACTERS = 2**24
PARQUET_BATCH_ROWS = 256
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class Document:
    line: int
    """Counted from 1. In Parquet, the row."""
    text: str


def place(file: DataFile, line: int) -> str:
    return f"{file}, row {line}" if file.format == "parquet" else f"{file}:{line}"


def read_documents(file: DataFile, source: Source) -> Iterator[Document]:
    with reading(file), file.location.open() as stream:
        if file.format == "parquet":
            yield from _parquet(stream, file, source.column)
        elif file.format == "jsonl":
            yield from _json_lines(_lines(stream, file), file, source.column)
        elif source.text_unit == "line":
            yield from (line for line in _lines(stream, file) if line.text.strip())
        else:
            yield from _joined(_lines(stream, file), file, source.text_unit == "paragraph")


def _lines(stream: IO[bytes], file: DataFile) -> Iterator[Document]:
    """Lines without their ends, whatever the compression, byte-order mark or kind of line end."""
    text = open_text(stream)
    for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARACTERS + 2), ""), 1):
        # Files joined with `cat` have a mark at the start of later lines too.
        line = line.removesuffix("\n").removeprefix("\ufeff")
        _check_length(len(line), file, number)
        if "\0" in line or not is_unicode(line):
            raise InputError(f"{place(file, number)}: this is not UTF-8 text. Save it as UTF-8.")
        yield Document(number, line)


def open_text(stream: IO[bytes]) -> IO[str]:
    buffered = io.BufferedReader(_decompressed(stream))
    start = buffered.peek(4)
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), "utf-8")
    # Bad bytes are kept as surrogates, so that the error can name their line.
    return io.TextIOWrapper(buffered, encoding, errors="surrogateescape")


def _decompressed(stream: Any) -> Any:
    """Chosen by the first bytes: browsers unpack a `.gz` and leave its name."""
    stream = io.BufferedReader(stream)
    start = stream.peek(4)[:4]
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=stream)
    if start == b"\x28\xb5\x2f\xfd" or start[1:] == b"\x2a\x4d\x18":  # A frame, or a skippable one.
        import pyarrow

        # Unlike the `zstandard` package's reader, this one fails on a file that was cut short.
        return pyarrow.CompressedInputStream(stream, "zstd")
    return stream


def _json_lines(lines: Iterable[Document], file: DataFile, column: str) -> Iterator[Document]:
    for line in lines:
        if not line.text.strip():
            continue
        where = place(file, line.line)
        try:
            row = json.loads(line.text)
        except RecursionError:
            raise InputError(f"{where}: this row is nested too deeply. Flatten it.") from None
        except ValueError as error:
            why = re.sub(r": line \d+ (column \d+).*", r" at \1", str(error))
            raise InputError(
                f"{where}: this is not JSON ({why}). Each line must be one whole JSON object, "
                "with no list around them."
            ) from None
        if not isinstance(row, dict):
            raise InputError(
                f'{where}: each line must be an object such as {{"{column}": "..."}}, '
                f"not {brief(row)}."
            )
        key = column if column in row else _find_column(list(row), column, where)
        yield _document(row[key], file, line.line, key)


def open_parquet(stream: IO[bytes]) -> Any:
    import pyarrow.parquet

    # Without a buffer size, pyarrow loads a whole row group's column at once.
    return pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)


def _parquet(stream: IO[bytes], file: DataFile, column: str) -> Iterator[Document]:
    table = open_parquet(stream)
    key = _find_column(table.schema_arrow.names, column, str(file))
    batches = table.iter_batches(PARQUET_BATCH_ROWS, columns=[key], use_threads=False)
    values = (value for batch in batches for value in batch.column(0).to_pylist())
    for number, value in enumerate(values, 1):
        yield _document(value, file, number, key)


def _joined(lines: Iterable[Document], file: DataFile, by_paragraph: bool) -> Iterator[Document]:
    held: list[str] = []
    first = length = 0
    for line in lines:
        if line.text.strip() or (held and not by_paragraph):
            first, length = (first, length) if held else (line.line, 0)
            held.append(line.text)
            length += len(line.text) + 1
            _check_length(length - 1, file, first)
        elif held:
            yield Document(first, "\n".join(held))
            held = []
    if held:
        yield Document(first, "\n".join(held).rstrip())


def _find_column(columns: list[str], wanted: str, where: str) -> str:
    if wanted in columns:
        return wanted
    alike = [name for name in columns if name.strip().lower() == wanted.lower()]
    if len(alike) == 1:
        return alike[0]
    raise InputError(
        f"{where}: there is no column {wanted!r}. {list_choices(wanted, columns[:20])} "
        "Name it with --set data.train.column=NAME, or data.validation.column."
    )


def _document(value: object, file: DataFile, line: int, column: str) -> Document:
    if not isinstance(value, str):
        shown = "null" if value is None else brief(value)
        raise InputError(
            f"{place(file, line)}: {column!r} must be text, not {shown}. Fix or remove the row."
        )
    _check_length(len(value), file, line)
    if not is_unicode(value):
        raise InputError(f"{place(file, line)}: {column!r} holds half of a Unicode surrogate pair.")
    return Document(line, value)


def _check_length(characters: int, file: DataFile, line: int) -> None:
    if characters > MAX_DOCUMENT_CHARACTERS:
        raise InputError(
            f"{place(file, line)}: a line or document may have at most "
            f"{MAX_DOCUMENT_CHARACTERS:,} characters. Split it."
        )


def is_unicode(text: str) -> bool:
    with contextlib.suppress(UnicodeEncodeError):
        return text.isascii() or bool(text.encode())
    return False

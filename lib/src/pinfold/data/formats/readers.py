"""The one reader of rows, for corpora, maps, chats, pairs and tasks. It streams."""

from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

from pinfold.data.formats import streams
from pinfold.data.formats.csv_rows import csv_rows
from pinfold.data.formats.json_rows import json_rows
from pinfold.data.sources.files import reading
from pinfold.data.sources.parts import Part
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.sources import Source

Row = dict[str, Any]
_BATCH_ROWS = 256


def read_rows(
    part: Part, source: Source, set_fields: Collection[str] = (), only_column: bool = False
) -> Iterator[tuple[int, Row]]:
    """Yield each row of a part, with the line number that `part.place` takes.

    A text file's rows have just `source.column`. `set_fields` help to find the header of a set's
    CSV. With `only_column`, a row may lack the other columns.
    """
    file, column = part.file, source.column if only_column else None
    rows: Iterable[tuple[int, object]]
    if source.columns and file.format not in ("csv", "tsv"):
        raise InputError(f"columns is for CSV and TSV, and {file} is neither. Leave it unset.")
    with reading(file), file.location.open() as stream:
        if file.format == "parquet":
            rows = _parquet(stream, part, column)
        elif file.format == "arrow":
            rows = _arrow(stream, part, column)
        elif file.format == "jsonl":
            rows = json_rows(streams.text_of(stream, part), part, not only_column)
        elif file.format == "text":
            units = _text_units(streams.text_of(stream, part), part, source.text_unit)
            rows = ((line, {source.column: text}) for line, text in units)
        else:
            rows = csv_rows(streams.open_text(stream), part, source, set_fields)
        for line, row in rows:
            if not isinstance(row, dict):
                raise InputError(
                    f"{part.place(line)}: expected an object with named fields, not {brief(row)}."
                )
            yield line, row


def read_documents(part: Part, source: Source) -> Iterator[tuple[int, str]]:
    for line, row in read_rows(part, source, only_column=True):
        try:
            text = text_in(row, source.column)
        except InputError as error:
            raise InputError(f"{part.place(line)}: {error}") from None
        streams.check_length(len(text), part, line)
        yield line, text


def text_in(row: Row, column: str) -> str:
    key = column if column in row else _find_column(list(row), column)
    if not isinstance(value := row[key], str):
        shown = "null" if value is None else brief(value)
        raise InputError(f"{key!r} must be text, not {shown}. Fix or remove the row.")
    if not streams.is_unicode(value):
        raise InputError(f"{key!r} holds half of a Unicode surrogate pair.")
    return value


def _parquet(stream: IO[bytes], part: Part, column: str | None) -> Iterator[tuple[int, Row]]:
    import pyarrow.parquet

    # Without a buffer size, pyarrow loads a whole row group's column at once.
    table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    columns = column and [_find_column(table.schema_arrow.names, column, f"{part.file}: ")]
    for number, first in row_groups_of(table, part):
        batches = table.iter_batches(_BATCH_ROWS, [number], columns, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), first)


def row_groups_of(table: Any, part: Part) -> Iterator[tuple[int, int]]:
    """Yield the number of each Parquet row group that starts in a part, and of its first row."""
    offset, first = 0, 1
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        if part.end is None or part.start <= min(offset, part.file.size - 1) < part.end:
            yield number, first
        offset += sum(group.column(n).total_compressed_size for n in range(group.num_columns))
        first += group.num_rows


def arrow_batches(stream: IO[bytes]) -> tuple[list[str], Iterable[Any]]:
    """Return the column names and the batches of an Arrow file.

    It may be in the stream format, as `datasets` saves it, or in the file format, as pandas does.
    """
    import pyarrow.ipc

    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    table = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(stream)
    batches = map(table.get_batch, range(table.num_record_batches)) if is_file else table
    return table.schema.names, batches


def _arrow(stream: IO[bytes], part: Part, column: str | None) -> Iterator[tuple[int, Row]]:
    names, batches = arrow_batches(stream)
    columns = [_find_column(names, column, f"{part.file}: ")] if column else names
    slices = (
        batch.select(columns).slice(start, _BATCH_ROWS)
        for batch in batches
        for start in range(0, len(batch), _BATCH_ROWS)
    )
    return enumerate((row for rows in slices for row in rows.to_pylist()), 1)


def _text_units(text: IO[str], part: Part, unit: str) -> Iterator[tuple[int, str]]:
    lines = enumerate((line.removesuffix("\n") for line in streams.lines_of(text, part)), 1)
    if unit == "line":
        yield from ((number, line) for number, line in lines if line.strip())
        return
    held: list[str] = []
    first = length = 0
    for number, line in lines:
        if line.strip() or (held and unit == "file"):
            first, length = (first, length) if held else (number, 0)
            held.append(line)
            length += len(line) + 1
            streams.check_length(length - 1, part, first)
        elif held:
            yield first, "\n".join(held)
            held = []
    if held:
        yield first, "\n".join(held).rstrip()


def _find_column(columns: list[str], wanted: str, where: str = "") -> str:
    if wanted in columns:
        return wanted
    alike = [name for name in columns if name.strip().lower() == wanted.lower()]
    if len(alike) == 1:
        return alike[0]
    raise InputError(
        f"{where}there is no column {wanted!r}. {list_choices(wanted, columns[:20])} Name it as "
        "the source's column, as in --set data.train.column=NAME. A CSV needs a header, or "
        "the source's columns."
    )

"""Reading a part of a file as Arrow batches, with its types and its nested columns."""

import itertools
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from pinfold.data.formats.readers import arrow_batches, read_rows, row_groups_of
from pinfold.data.sources.files import reading
from pinfold.data.sources.parts import Part
from pinfold.spec.errors import InputError
from pinfold.spec.sources import Source

_BATCH_BYTES, _MOST_ROWS = 2**23, 2**16
_INFERRED_ROWS = 4096
"""The rows in a batch from a format that has no types."""


def read_batches(part: Part, source: Source) -> Iterator[tuple[int, Any]]:
    """Yield each batch of a part, after the line of its first row. The file alone sizes them."""
    if part.file.format not in ("parquet", "arrow"):
        yield from _inferred(part, source)
        return
    with reading(part.file), part.file.location.open() as stream:
        if part.file.format == "parquet":
            yield from _parquet(stream, part)
            return
        first = 1
        for batch in arrow_batches(stream)[1]:
            yield first, batch
            first += len(batch)


def _parquet(stream: IO[bytes], part: Part) -> Iterator[tuple[int, Any]]:
    table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    if not (table.metadata.num_rows or part.start):  # The function can still pass the columns on.
        yield 1, pa.RecordBatch.from_pylist([], table.schema_arrow)
    for number, first in row_groups_of(table, part):
        group = table.metadata.row_group(number)
        rows = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        for batch in table.iter_batches(min(max(1, rows), _MOST_ROWS), [number], use_threads=False):
            yield first, batch
            first += len(batch)


def _inferred(part: Part, source: Source) -> Iterator[tuple[int, Any]]:
    for numbered in itertools.batched(read_rows(part, source), _INFERRED_ROWS):
        lines, rows = zip(*numbered, strict=True)
        columns = {}
        for name in dict.fromkeys(name for row in rows for name in row):
            try:
                columns[name] = pa.array([row.get(name) for row in rows])
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                raise InputError(
                    f"{part.place(lines[0])}: in the rows from here on, {name!r} has no one type: "
                    f"{error}. Clean it first, in a map without batches."
                ) from None
        yield lines[0], pa.RecordBatch.from_pydict(columns)

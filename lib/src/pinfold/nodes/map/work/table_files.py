"""Writing the batches of one of a map's outputs as Parquet files that share a schema."""

import base64
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from pinfold.spec.errors import PinfoldError

_ROW_GROUP_BYTES = 2**25


def common_schema(output: str, encoded: Iterable[str]) -> Any:
    """Return the schema that holds all of an output's batches. A missing column becomes nulls."""
    buffers = (pa.py_buffer(base64.b64decode(text)) for text in dict.fromkeys(encoded))
    schemas = list(map(pa.ipc.read_schema, buffers)) or [pa.schema([])]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise PinfoldError(
            f"The batches of {output} do not fit one table: {error}. Give them one schema."
        ) from None


class TableFile:
    def __init__(self, file: Path, schema: Any) -> None:
        self._name, self._schema = file.name, schema
        self._held: list[Any] = []
        self._held_bytes = 0
        try:
            self._writer = pyarrow.parquet.ParquetWriter(file, schema, compression="zstd")
        except pa.ArrowException as error:
            raise PinfoldError(
                f"Parquet cannot hold the columns of {file.name}: {error}."
            ) from None

    def write(self, stream: bytes) -> None:
        if (table := pa.ipc.open_stream(stream).read_all()).num_rows:
            self._held.append(table)
            self._held_bytes += len(stream)
        if self._held_bytes >= _ROW_GROUP_BYTES:
            self._write_row_group()

    def close(self) -> None:
        with self._writer:
            self._write_row_group()

    def _write_row_group(self) -> None:
        tables, self._held, self._held_bytes = self._held, [], 0
        if not tables:
            return
        try:
            tables.insert(0, self._schema.empty_table())
            self._writer.write_table(pa.concat_tables(tables, promote_options="permissive"))
        except pa.ArrowException as error:
            raise PinfoldError(
                f"The batches of {self._name} do not fit one table: {error}. Give them one schema."
            ) from None

"""What a map with batches or with several outputs writes into a shard: a frame for each item.

A frame holds the number of its output, and a line of JSON or an Arrow stream.
"""

import base64
import collections
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pinfold.data.formats.writing import as_line
from pinfold.spec.errors import InputError, brief, list_choices

HEADER = struct.Struct("<HQ")
"""The number of a frame's output, and the length of its content."""


class Framer:
    """An encoder of the items that a function yields for one part."""

    def __init__(self, outputs: Sequence[str], has_batches: bool) -> None:
        self._outputs, self._has_batches = list(outputs), has_batches
        self._rows: collections.Counter[str] = collections.Counter()
        self._schemas: dict[str, dict[str, None]] = {}

    @property
    def facts(self) -> dict[str, Any]:
        """The counts of the rows so far, and the schemas that each output's batches have had."""
        return {
            "rows": self._rows.total(),
            "counts": {f"rows/{name}": self._rows[name] for name in self._outputs},
            "schemas": {name: list(schemas) for name, schemas in self._schemas.items()},
        }

    def frames(self, returned: Any) -> Iterator[bytes]:
        is_one_item = isinstance(returned, dict | str) or hasattr(returned, "schema")
        if is_one_item or not isinstance(returned, Iterable):
            what = "batch" if self._has_batches else "row"
            raise InputError(
                f"the function returned a {type(returned).__name__}. Yield each {what}."
            )
        for item in returned:
            output, item = self._routed(item)
            content = self._stream_of(output, item) if self._has_batches else as_line(item)
            self._rows[output] += item.num_rows if self._has_batches else 1
            yield HEADER.pack(self._outputs.index(output) if output else 0, len(content)) + content

    def _routed(self, item: Any) -> tuple[str, Any]:
        if not self._outputs:
            return "", item
        if not (isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)):
            raise InputError(
                f"the map has outputs, so its function must yield pairs, as in "
                f"({self._outputs[0]!r}, ...), not a {type(item).__name__}."
            )
        if item[0] not in self._outputs:
            choices = list_choices(item[0], self._outputs)
            raise InputError(f"the map has no output {brief(item[0])}. {choices}")
        return item

    def _stream_of(self, output: str, batch: Any) -> bytes:
        import pyarrow as pa

        if not isinstance(batch, pa.RecordBatch | pa.Table):
            raise InputError(
                f"a map with batches yields pyarrow's RecordBatch or Table, not a "
                f"{type(batch).__name__}. Convert it, as with pyarrow.table(...)."
            )
        schema = base64.b64encode(batch.schema.serialize()).decode()
        self._schemas.setdefault(output, {})[schema] = None
        return as_stream(batch)


def as_stream(batch: Any) -> bytes:
    import pyarrow as pa

    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
        writer.write(batch)
    return bytes(sink.getvalue())


def batch_in(stream: bytes) -> Any:
    import pyarrow as pa

    reader = pa.ipc.open_stream(stream)
    return next(iter(reader), pa.RecordBatch.from_pylist([], reader.schema))


def frames_in(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each frame's output and content, from bytes that are cut anywhere."""
    held = bytearray()
    for chunk in chunks:
        held += chunk
        start = 0
        while len(held) - start >= HEADER.size:
            output, length = HEADER.unpack_from(held, start)
            if (end := start + HEADER.size + length) > len(held):
                break
            yield output, bytes(held[start + HEADER.size : end])
            start = end
        del held[:start]

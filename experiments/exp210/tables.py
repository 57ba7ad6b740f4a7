"""Turning documents into a table of chains."""

from collections.abc import Iterator

import pyarrow as pa
from contactkit.documents import read_chain

_CONTACT = pa.struct([("first", pa.uint16()), ("second", pa.uint16())])
_SCHEMA = pa.schema(
    [("entry", pa.string()), ("text", pa.string()), ("contacts", pa.list_(_CONTACT))]
)


def chain_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[str, pa.Table]]:
    """Yield each side's chains. `text` has a letter for each residue, with spaces between."""
    for batch in batches:
        sides: dict[str, list[dict[str, object]]] = {}
        for row in batch.to_pylist():
            chain = read_chain(row["document"])
            sides.setdefault(row["side"], []).append(
                {
                    "entry": row["entry"],
                    "text": " ".join(chain.sequence),
                    "contacts": chain.contacts,
                }
            )
        yield from ((side, pa.Table.from_pylist(rows, _SCHEMA)) for side, rows in sides.items())

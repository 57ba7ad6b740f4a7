"""The shards of a `Deduplicate`: each part's rows as JSON lines, with their MinHash signatures."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, cast

import numpy as np

from pinfold.data.formats import streams
from pinfold.data.formats.readers import read_rows, text_in
from pinfold.data.formats.writing import as_line
from pinfold.data.shards.shelf import PartFacts
from pinfold.data.sources.parts import Part
from pinfold.nodes.map.spec import Deduplicate
from pinfold.nodes.map.work.minhash import band_hashes
from pinfold.nodes.map.work.words import in_batches
from pinfold.spec.errors import InputError
from pinfold.spec.job import job_from_dict
from pinfold.store.records import SettingsJson

ENDS, LINES, FIRST_BAND = range(3)
"""The columns of a part's `table`, stored one after another, with 64 bits for each document.

They are where its JSON line ends in the part's rows, its line in the source, and its band hashes.
"""


class Signer:
    def __init__(self, job: SettingsJson, code: str) -> None:
        shard_job = job_from_dict(job)
        shard_job.limits_of(is_guarded=False).apply()
        self._settings = cast(Deduplicate, shard_job.node)

    def write(self, parts: Sequence[Part], folder: Path) -> list[PartFacts]:
        with (folder / "rows").open("wb") as rows, (folder / "table").open("wb") as table:
            return [self._write_part(part, rows, table) for part in parts]

    def _write_part(self, part: Part, rows: IO[bytes], table: IO[bytes]) -> PartFacts:
        start, first_number = rows.tell(), table.tell() // 8
        blocks = [np.zeros((FIRST_BAND + self._settings.bands, 0), np.uint64)]
        for batch in in_batches(self._read(part), lambda document: document[1]):
            lines, texts, written = zip(*batch, strict=True)
            ends = rows.tell() - start + np.cumsum(list(map(len, written)))
            places = np.array([ends, lines], np.uint64)
            blocks.append(np.vstack([places, band_hashes(texts, self._settings)]))
            rows.writelines(written)
        table.write((columns := np.hstack(blocks)).astype("<u8").tobytes())
        sizes = {"documents": columns.shape[1], "bytes": rows.tell() - start}
        return {"start": start, "first_number": first_number, **sizes}

    def _read(self, part: Part) -> Iterator[tuple[int, str, bytes]]:
        source = self._settings.source
        for line, row in read_rows(part, source):
            try:
                text, written = text_in(row, source.column), as_line(row)
            except InputError as error:
                raise InputError(f"{part.place(line)}: {error}") from None
            streams.check_length(len(text), part, line)
            yield line, text, written

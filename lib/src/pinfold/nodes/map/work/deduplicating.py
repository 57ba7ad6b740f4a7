"""The work of a `Deduplicate`: signatures by shard, and then one pass that matches them."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import numpy as np

from pinfold.data.formats.readers import text_in
from pinfold.data.formats.writing import REMOVED, SAMPLE_CHARACTERS, SAMPLE_ROWS, sample_lines
from pinfold.data.shards.blocks import ArrayFile
from pinfold.data.shards.shelf import Held
from pinfold.data.sources.parts import Part
from pinfold.nodes.map.spec import Deduplicate
from pinfold.nodes.map.work.mapping import CHUNK_BYTES, COPIERS, Applying
from pinfold.nodes.map.work.minhash import first_of_cluster
from pinfold.nodes.map.work.signing import ENDS, FIRST_BAND, LINES, Signer
from pinfold.store.documents import UnreadableError, digest, read_document, write_document
from pinfold.store.location import Location
from pinfold.store.outputs import listed_output, sha256_of
from pinfold.store.records import FinalFields, Row

_LATEST = "latest.json"
"""The file beside the shards that lists the latest output's files, by what went into each."""
_log = logging.getLogger(__name__)


class _Signed:
    """The documents of a source's parts, numbered in order, as their shards hold them."""

    def __init__(self, shelf: Location, parts: Sequence[Part], held: Mapping[str, Held]) -> None:
        self.parts, self._shelf, self._held = parts, shelf, held
        counts = [held[part.key].facts["documents"] for part in parts]
        self.firsts = np.cumsum([0, *counts])
        """The number of each part's first document, and then the number of documents."""

    def column(self, part: Part, number: int) -> Any:
        held = self._held[part.key]
        count, table = held.facts["documents"], ArrayFile(self._shelf / held.shard / "table", "<u8")
        return table.read(held.facts["first_number"] + number * count, count)

    def band(self, number: int) -> Any:
        with ThreadPoolExecutor(COPIERS) as pool:
            read = map if self._shelf.local else pool.map
            return np.concatenate(
                [*read(lambda p: self.column(p, FIRST_BAND + number), self.parts)]
            )

    def kept_lines(self, part: Part, is_kept: Any) -> Iterator[bytes]:
        """Yield the JSON lines of these of a part's documents, in chunks."""
        ends = self.column(part, ENDS).astype(np.int64)
        offsets, held = np.pad(ends, (1, 0)), self._held[part.key]
        rows = ArrayFile(self._shelf / held.shard / "rows", "<u1")
        cuts = {0, *offsets.searchsorted(range(0, held.facts["bytes"], CHUNK_BYTES)), len(ends)}
        for first, last in itertools.pairwise(sorted(cuts)):
            bounds = offsets[first : last + 1]
            chunk = rows.read_bytes(
                held.facts["start"] + int(bounds[0]), int(bounds[-1] - bounds[0])
            )
            # Each run of kept lines starts and ends where `is_kept` changes.
            edges = bounds[
                np.flatnonzero(np.diff(is_kept[first:last], prepend=False, append=False))
            ]
            view = memoryview(chunk)
            yield b"".join(view[a:b] for a, b in (edges - bounds[0]).reshape(-1, 2).tolist())

    def find(self, document: int) -> tuple[Part, int, dict[str, object]]:
        """Return a document's part, its line there, and its row."""
        number = int(self.firsts.searchsorted(document, "right")) - 1
        part, within = self.parts[number], document - int(self.firsts[number])
        start, end = np.pad(self.column(part, ENDS), (1, 0))[within : within + 2].tolist()
        held = self._held[part.key]
        rows = ArrayFile(self._shelf / held.shard / "rows", "<u1")
        row = json.loads(rows.read_bytes(held.facts["start"] + start, end - start))
        return part, int(self.column(part, LINES)[within]), row


class Deduplicating(Applying):
    in_process_bytes = 2**23

    @property
    def _maker(self) -> type:
        return Signer

    def _write_output(self, parts: Sequence[Part], held: Mapping[str, Held]) -> FinalFields:
        signed = _Signed(self._shelf.folder, parts, held)
        documents, bands = int(signed.firsts[-1]), cast(Deduplicate, self._job.artifact).bands
        firsts = first_of_cluster(map(signed.band, range(bands)), documents)
        is_kept = firsts == np.arange(documents)
        masks = iter(np.split(is_kept, signed.firsts[1:-1]))
        files = {
            name: [(part, next(masks)) for part in file_parts]
            for name, file_parts in self._files(parts).items()
        }
        keys = {name: _key_of(masked_parts) for name, masked_parts in files.items()}
        earlier = self._earlier_files()
        sample = sample_lines(
            self._shown(signed, removed) | {"kept": self._shown(signed, int(firsts[removed]))}
            for removed in np.flatnonzero(~is_kept)[:SAMPLE_ROWS].tolist()
        )
        _log.info("A sample of what was removed:\n%s", sample.decode())

        with self._replacing_output() as folder, ThreadPoolExecutor(COPIERS) as pool:

            def write(name: str) -> str:
                if sha256 := self._link(earlier.get(keys[name]), folder / name):
                    return sha256
                chunks = (chunk for masked in files[name] for chunk in signed.kept_lines(*masked))
                return self._put(folder, name, chunks)

            hashes = dict(zip(files, pool.map(write, files), strict=True))
            hashes[REMOVED] = self._put(folder, REMOVED, iter([sample]))
        latest = {keys[name]: [self._job.id, name, hashes[name]] for name in files}
        write_document(self._shelf.folder / _LATEST, latest)
        kept = int(is_kept.sum())
        final: Row = {"rows_read": documents, "rows": kept, "removed": documents - kept}
        return {"final": final, **listed_output(self._folder, hashes)}

    def _earlier_files(self) -> dict[str, list[str]]:
        """Return the node id, name and hash of each file of the latest output, by its key."""
        with contextlib.suppress(UnreadableError):
            if self._folder.output.local:
                return read_document(self._shelf.folder / _LATEST) or {}
        return {}

    def _link(self, earlier: list[str] | None, target: Path) -> str | None:
        """Take an earlier output's file as a hard link, and return its hash, if it is intact."""
        if not earlier:
            return None
        node_id, name, sha256 = earlier
        file = self._folder.store.run(node_id).output / name
        with contextlib.suppress(OSError):  # It has been removed, or the disk has no hard links.
            if sha256_of(file) == sha256:
                target.parent.mkdir(parents=True, exist_ok=True)
                os.link(file.path, target)
                return sha256
        return None

    def _shown(self, signed: _Signed, document: int) -> dict[str, object]:
        part, line, row = signed.find(document)
        text = text_in(row, self._job.artifact.sources["source"].column)
        name = self._listed["source"]["names"][part.number]
        return {"file": name, "line": part.line_in_file(line), "text": text[:SAMPLE_CHARACTERS]}


def _key_of(parts: Sequence[tuple[Part, Any]]) -> str:
    """Name an output file by its parts, and by which of their documents are kept."""
    return digest([[part.key, hashlib.sha256(mask.tobytes()).hexdigest()] for part, mask in parts])

"""The work of a map: making its shards, and joining them into a file for each source file."""

import collections
import contextlib
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

from pinfold.data.formats.writing import REMOVED, output_names, sample_lines
from pinfold.data.shards.blocks import ArrayFile
from pinfold.data.shards.pool import complete
from pinfold.data.shards.shelf import Held, PartFacts, Recipe, Shelf
from pinfold.data.sources.parts import Part
from pinfold.guard.reports import merged
from pinfold.nodes.function.work.given import Given
from pinfold.nodes.map.spec import Map
from pinfold.nodes.map.work.attempt import Sharded
from pinfold.nodes.map.work.frames import frames_in
from pinfold.nodes.map.work.mapper import GuardedMapper, Mapper
from pinfold.project.ids.identity import map_key
from pinfold.spec.errors import PinfoldError
from pinfold.store.location import Location
from pinfold.store.outputs import is_built, listed_output, sha256_of
from pinfold.store.records import FinalFields, Row
from pinfold.worker.leader import WorkContext

COPIERS, CHUNK_BYTES = 8, 2**23
_Opener = Callable[[Path], Any]
"""A function that opens a file, which then has `write` and `close`."""
_log = logging.getLogger(__name__)


class Applying(Sharded):
    def has_finished(self, attempt: WorkContext) -> bool:
        return is_built(self._folder, attempt.writer.record)

    @functools.cached_property
    def _given(self) -> Given:
        return Given(self._job, self._scratch, left_alone="source")

    @functools.cached_property
    def _shelf(self) -> Shelf:
        return Shelf(self._home / "maps" / map_key(self._job.artifact, self._job.inputs))

    @property
    def _map(self) -> Map:
        return cast(Map, self._job.artifact)

    @property
    def _maker(self) -> type:
        return GuardedMapper if self._job.artifact.is_guarded else Mapper

    def _recipe(self, name: str) -> Recipe:
        arguments = {
            "job": self._job.replace(artifact=self._given.artifact).to_dict(),
            "code": str(self._scratch / "code"),
        }
        maker = f"{self._maker.__module__}:{self._maker.__name__}"
        return Recipe(maker, arguments, self._shelf, self._job.artifact.name)

    def _make_share(self, task: int, tasks: int) -> int:
        with self._on_steady_inputs():
            return super()._make_share(task, tasks)

    @contextlib.contextmanager
    def _on_steady_inputs(self) -> Iterator[None]:
        """Check the inputs after the block, and delete the shards if an input changed meanwhile."""
        given = self._given
        try:
            yield
        finally:
            try:
                given.check()
            except PinfoldError as error:
                if not error.__cause__:  # With a cause, the input was only unreadable.
                    self._shelf.folder.remove()
                raise

    def _finish(self, attempt: WorkContext) -> FinalFields:
        parts = self._parts("source")
        with self._on_steady_inputs():
            held = complete(self._recipe("source"), parts, self._job.workers, self._check_stop)
        attempt.writer.claim.confirm()
        return self._write_output(parts, held)

    def _files(self, parts: Sequence[Part]) -> dict[str, list[Part]]:
        """Map the name of each file of the output to the parts that it is made from."""
        files = [list(group) for _, group in itertools.groupby(parts, lambda part: part.number)]
        ending = ".parquet" if self._map.batches else ".jsonl"
        return dict(zip(output_names(self._listed["source"]["names"], ending), files, strict=True))

    def _write_output(self, parts: Sequence[Part], held: Mapping[str, Held]) -> FinalFields:
        names, facts = self._files(parts), [held[part.key].facts for part in parts]
        with self._replacing_output() as folder, ThreadPoolExecutor(COPIERS) as pool:
            if self._map.has_frames:
                split = functools.partial(self._split, folder, held, self._openers(facts))
                written = pool.map(split, names, names.values())
                hashes = dict(sorted(pair for files in written for pair in files.items()))
            else:
                join = functools.partial(self._join, folder, held)
                hashes = dict(zip(names, pool.map(join, names, names.values()), strict=True))
            if any(result["constants"] for result in facts):
                rows = (
                    {"file": self._listed["source"]["names"][part.number]} | row
                    for part in parts
                    for row in held[part.key].facts["sample"]
                )
                content = sample_lines(rows)
                _log.info("A sample of what was removed:\n%s", content.decode())
                hashes[REMOVED] = self._put(folder, REMOVED, iter([content]))
        counts: collections.Counter[str] = collections.Counter()
        for result in facts:
            counts.update({"rows_read": result["read"], "rows": result["rows"], **result["counts"]})
        constants = {k: v for result in facts for k, v in result["constants"].items()}
        final: Row = {**counts, **constants}
        guard = merged(result.get("guard") for result in facts)
        return {"final": final, "guard": guard, **listed_output(self._folder, hashes)}

    @contextlib.contextmanager
    def _replacing_output(self) -> Iterator[Path]:
        """Yield a local folder for the output. Files for an object store leave it one by one."""
        if self._folder.output.local:
            with self._folder.output.building() as folder:
                yield folder
        else:
            self._folder.output.remove()
            yield self._scratch / "out"

    def _join(
        self, folder: Path, held: Mapping[str, Held], name: str, parts: Sequence[Part]
    ) -> str:
        return self._put(folder, name, self._chunks(held, parts))

    def _chunks(self, held: Mapping[str, Held], parts: Sequence[Part]) -> Iterator[bytes]:
        for result in (held[part.key] for part in parts):
            rows = ArrayFile(self._shelf.folder / result.shard / "rows", "<u1")
            start, end = result.facts["start"], result.facts["start"] + result.facts["bytes"]
            for at in range(start, end, CHUNK_BYTES):
                self._check_stop()
                yield rows.read_bytes(at, min(CHUNK_BYTES, end - at))

    def _openers(self, facts: Sequence[PartFacts]) -> dict[str, _Opener]:
        """Return the function that opens a file of each output. A map's only output has no name."""
        outputs = self._map.outputs or ("",)
        if not self._map.batches:
            return dict.fromkeys(outputs, lambda file: file.open("wb"))
        from pinfold.nodes.map.work.table_files import TableFile, common_schema  # It needs pyarrow.

        openers: dict[str, _Opener] = {}
        for output in outputs:
            seen = (text for result in facts for text in result.get("schemas", {}).get(output, ()))
            schema = common_schema(output or self._map.name, seen)
            openers[output] = functools.partial(TableFile, schema=schema)
        return openers

    def _split(
        self,
        folder: Path,
        held: Mapping[str, Held],
        openers: Mapping[str, _Opener],
        name: str,
        parts: Sequence[Part],
    ) -> dict[str, str]:
        """Write each output's file for one file of the source, and return their hashes by path."""
        paths = [Path(output, name).as_posix() for output in openers]
        with contextlib.ExitStack() as stack:
            files = []
            for path, open_file in zip(paths, openers.values(), strict=True):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                files.append(stack.enter_context(contextlib.closing(open_file(folder / path))))
            for output, content in frames_in(self._chunks(held, parts)):
                files[output].write(content)
        hashes = {path: sha256_of(Location.parse(folder / path)) for path in paths}
        for path in paths:
            self._send(folder, path)
        return hashes

    def _put(self, folder: Path, name: str, chunks: Iterator[bytes]) -> str:
        file, hasher = folder / name, hashlib.sha256()
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as out:
            for chunk in chunks:
                self._check_stop()
                out.write(chunk)
                hasher.update(chunk)
        self._send(folder, name)
        return hasher.hexdigest()

    def _send(self, folder: Path, name: str) -> None:
        if not self._folder.output.local:
            (self._folder.output / name).upload(folder / name)
            (folder / name).unlink()

"""Calling a map's function on the rows of each part, from a process of the pool."""

import collections
import contextlib
import dataclasses
import itertools
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

from pinfold.data.formats.readers import Row, read_rows
from pinfold.data.formats.set_rows import set_rows
from pinfold.data.formats.writing import Removals
from pinfold.data.shards.pool import ShardError
from pinfold.data.shards.shelf import PartFacts
from pinfold.data.sources.parts import Part
from pinfold.guard.order import seed_generators
from pinfold.nodes.function.work.given import readable_for
from pinfold.nodes.function.work.process import (
    FunctionDiedError,
    FunctionError,
    FunctionProcess,
    guard_policy,
)
from pinfold.nodes.map.spec import Map, ShardJob
from pinfold.nodes.map.work.frames import as_stream
from pinfold.nodes.map.work.map_process import map_parts
from pinfold.nodes.map.work.map_rows import mapped_lines
from pinfold.runner.failures import explain_function
from pinfold.spec.errors import InputError
from pinfold.spec.job import job_from_dict
from pinfold.spec.loading import load_function
from pinfold.store.documents import Document
from pinfold.store.records import SettingsJson

_BATCH_ROWS, _BATCH_SECONDS = 1024, 0.002
"""The limits on a batch's rows and reading time. The latter keeps batches of long rows small."""


class _Rows(Iterator[Row]):
    """A part's rows, with the line of the last one read."""

    def __init__(self, numbered: Iterator[tuple[int, Row]]) -> None:
        self._first = list(itertools.islice(numbered, 1))
        self._numbered = itertools.chain(self._first, numbered)
        self.line = self.count = 0
        self.fault: InputError | None = None

    @property
    def is_empty(self) -> bool:
        return not self._first

    def __next__(self) -> Row:
        try:
            self.line, row = next(self._numbered)
        except InputError as error:
            self.fault = error
            raise
        self.count += 1
        return row


class Mapper:
    """A maker of shards that calls a function of the harness in this process."""

    def __init__(self, job: SettingsJson, code: str) -> None:
        self._job, self._code = cast(ShardJob, job_from_dict(job)), code
        self._map = cast(Map, self._job.artifact)
        self._job.limits_of(is_guarded=False).apply()

    def write(self, parts: Sequence[Part], folder: Path) -> list[PartFacts]:
        with (folder / "rows").open("wb") as out:
            return [self._write_part(part, out) for part in parts]

    def _write_part(self, part: Part, out: IO[bytes]) -> PartFacts:
        start = out.tell()
        rows = _Rows(self._read(part))
        facts = {"read": 0, "rows": 0, **dataclasses.asdict(Removals())}
        # A later part of a file that could not be split has no rows, so no call is made.
        if not (rows.is_empty and part.start):
            facts |= self._call(part, rows, out)
        return facts | {"start": start, "bytes": out.tell() - start}

    def _read(self, part: Part) -> Iterator[tuple[int, Any]]:
        """Return a part's rows, or its batches as Arrow streams, each after its line."""
        source = self._map.source
        if self._map.batches:
            from pinfold.data.formats.tables import read_batches  # It imports pyarrow.

            return ((line, as_stream(batch)) for line, batch in read_batches(part, source))
        if self._map.reads_a_set:
            return set_rows(part, source, has_plain_text=True)
        return read_rows(part, source)

    def _arguments(self, part: Part) -> dict[str, object]:
        """Return what the function takes beside a part's rows."""
        return self._job.arguments

    def _call(self, part: Part, rows: _Rows, out: IO[bytes]) -> PartFacts:
        removals, written = [Removals()], 0
        if self._code not in sys.path:  # The experiment may bring an engine.
            sys.path.insert(0, self._code)
        try:
            function = load_function(self._map.call)
            seed_generators(part.key)
            for line in mapped_lines(function(rows, **self._arguments(part)), removals):
                out.write(line)
                written += 1
        except Exception as error:
            if error is rows.fault:  # Its message names the place already.
                raise
            message, trace = explain_function(error, self._job.secrets, self._code)
            raise ShardError(_at(part, rows.line) + message, trace) from None
        return {"read": rows.count, "rows": written, **dataclasses.asdict(removals[-1])}


class GuardedMapper(Mapper):
    """A maker of shards that calls the experiment's function in a guarded process."""

    def __init__(self, job: SettingsJson, code: str) -> None:
        super().__init__(job, code)
        self._process: FunctionProcess | None = None

    def _call(self, part: Part, rows: _Rows, out: IO[bytes]) -> PartFacts:
        process = self._process = self._process or self._start()
        lines: collections.deque[int] = collections.deque([0], _BATCH_ROWS + 1)
        reply: Document = {"taken": 0}
        process.send((part.key, self._map.outputs or (), self._map.batches))
        try:
            while (message := process.receive())[0] != "done":
                if message[0] == "ended":
                    raise FunctionDiedError(message[1])
                kind, reply = message
                out.write(reply["lines"])
                if kind == "more":
                    process.send(_next_batch(rows, lines))
            process.receive()  # Wait until the files that the function left have been removed.
        except FunctionError as error:
            line = lines[reply["taken"] - rows.count - 1]
            raise ShardError(_at(part, line) + str(error), error.trace) from None
        except FunctionDiedError as error:
            if error.code < 0:  # The pool tries the shard again, as for any process that dies.
                os.kill(os.getpid(), signal.SIGKILL)
            raise ShardError(_at(part, 0) + str(error)) from None
        finally:
            if sys.exception():
                process.close()
                self._process = None
        # The first row has been read even if the function took none.
        least = 0 if rows.is_empty or self._map.batches else 1
        return {**reply["facts"], "read": max(reply["facts"]["read"], least)}

    def _start(self) -> FunctionProcess:
        code = Path(self._code)
        folder = Path(tempfile.mkdtemp(prefix="", dir=code.parent))
        readable = readable_for(self._map.inputs)
        policy = guard_policy(self._job, self._map, code, folder, readable)
        working = Path(policy.writable[0])
        return FunctionProcess(map_parts, self._job, self._map.call, code, policy, working)


def _next_batch(rows: _Rows, lines: collections.deque[int]) -> list[Row]:
    batch, deadline = [], time.monotonic() + _BATCH_SECONDS
    # A bad row counts only if the function reads that far, wherever a batch happens to end.
    with contextlib.suppress(InputError):
        for row in itertools.islice(rows, 0 if rows.fault else _BATCH_ROWS):
            batch.append(row)
            lines.append(rows.line)
            if time.monotonic() > deadline:
                break
    if rows.fault and not batch:
        raise rows.fault
    return batch


def _at(part: Part, line: int) -> str:
    return f"{part.place(line) if line else part.file}: "

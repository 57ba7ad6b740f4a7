"""Calling a map's function on the rows of each part, in a process of the pool."""

import contextlib
import dataclasses
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from pinfold.data.parts import Part
from pinfold.data.pool import ShardError
from pinfold.data.readers import Row, read_rows
from pinfold.data.writing import Removals, as_line
from pinfold.spec.corpus import Map
from pinfold.spec.errors import InputError, brief
from pinfold.spec.job import ShardJob
from pinfold.spec.loading import load_component
from pinfold.spec.signature import Call
from pinfold.store.documents import Document
from pinfold.worker.failures import explain_function
from pinfold.worker.imports import restrict_imports


class Mapper:
    def __init__(self, job: Document, code: str, inputs: dict[str, str]) -> None:
        self._job, self._code = ShardJob.from_dict(job), code
        self._map = cast(Map, self._job.artifact)
        restrict_imports(self._job)
        sys.path.insert(0, code)
        with self._explaining(lambda: ""):
            self._function, options = load_component(Call.of(self._map))
        paths = {name: Path(path) for name, path in inputs.items()}
        self._arguments = {**paths, **self._job.arguments, **options}

    def write(self, parts: Sequence[Part], folder: Path) -> list[Document]:
        with (folder / "rows").open("wb") as out:
            return [self._write_part(part, out) for part in parts]

    def _write_part(self, part: Part, out: IO[bytes]) -> Document:
        rows, start, written = _Rows(read_rows(part, self._map.source)), out.tell(), 0
        removals = [Removals()]
        # A later part of a file that could not be split has no rows, and is no call.
        if (first := list(itertools.islice(rows, 1))) or not part.start:
            _seed(part.key)
            with self._explaining(lambda: f"{part.place(rows.line) if rows.line else part.file}: "):
                given = itertools.chain(first, rows)
                for row in _with_removals(self._function(given, **self._arguments), removals):
                    out.write(as_line(row))
                    written += 1
                rows.require_no_fault()
        facts = {"start": start, "bytes": out.tell() - start, "read": rows.count, "rows": written}
        return facts | dataclasses.asdict(removals[-1])

    @contextlib.contextmanager
    def _explaining(self, where: Callable[[], str]) -> Iterator[None]:
        try:
            yield
        except _BadFileError as error:
            raise InputError(str(error)) from None
        except (Exception, SystemExit) as error:
            message, trace = explain_function(error, self._job, self._code)
            raise ShardError(where() + message, trace) from None


class _BadFileError(InputError):
    """Its message names the place already."""


class _Rows(Iterator[Row]):
    def __init__(self, numbered: Iterator[tuple[int, Row]]) -> None:
        self._numbered = numbered
        self.line = self.count = 0
        self._fault: _BadFileError | None = None

    def __next__(self) -> Row:
        try:
            self.line, row = next(self._numbered)
        except InputError as error:
            self._fault = _BadFileError(str(error))
            raise self._fault from None
        self.count += 1
        return row

    def require_no_fault(self) -> None:
        """A function that caught it would have lost the rest of the file in silence."""
        if self._fault:
            raise self._fault


def _with_removals(returned: Any, removals: list[Removals]) -> Iterator[object]:
    is_rows = isinstance(returned, Iterable) and not isinstance(returned, dict | str)
    if not is_rows:
        raise InputError(f"the function returned {brief(returned)}. Yield each row instead.")
    if isinstance(last := (yield from returned), Removals):
        removals.append(last)


def _seed(key: str) -> None:
    """So that a draw depends on the file, and not on which process had which files before it."""
    random.seed(key)
    np.random.seed(number := int(key[:8], 16))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(number)

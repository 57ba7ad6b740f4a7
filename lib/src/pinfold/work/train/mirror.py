"""An engine on several hosts: each call that rank 0 makes, the other ranks make too."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pinfold.data.prepare import Prepared, prepare
from pinfold.engines.engine import Engine, RankInfo, check_pretrained, open_engine
from pinfold.spec.job import RunJob
from pinfold.store.documents import Document
from pinfold.worker.gang import Gang


@contextlib.contextmanager
def open_mirrored(job: RunJob, gang: Gang) -> Iterator[Engine]:
    check_pretrained(job)
    with contextlib.ExitStack() as stack:
        with gang.all_doing("open", gang.coordinator):
            engine = stack.enter_context(_open(job, 0, gang.coordinator))
        yield _Mirrored(engine, gang)


def _open(
    job: RunJob, rank: int, coordinator: str | None
) -> contextlib.AbstractContextManager[Engine]:
    return open_engine(job.run, RankInfo(job.placement, rank, coordinator, f"{job.store}/{job.id}"))


class _Mirrored:
    def __init__(self, engine: Engine, gang: Gang) -> None:
        self._engine = engine
        self._gang = gang

    @property
    def step(self) -> int:
        return self._engine.step

    def describe(self) -> Document:
        return dict(self._everywhere("describe"))

    def initialize(self) -> None:
        self._everywhere("initialize")

    def load(self, source: str, what: Literal["weights", "state"]) -> None:
        self._everywhere("load", source, what)

    def save(self, target: str) -> None:
        self._everywhere("save", target)

    def weights_sha256(self) -> str:
        return str(self._everywhere("weights_sha256"))

    def updates(self, data: Prepared) -> Iterator[dict[str, float]]:
        updates = self._engine.updates(data)
        while True:
            with self._gang.all_doing("update"):
                values = next(updates)
            yield values

    def evaluate(self, data: Prepared) -> dict[str, float]:
        with self._gang.all_doing("evaluate"):
            return self._engine.evaluate(data)

    def probe(self, data: Prepared) -> dict[str, float]:
        with self._gang.all_doing("probe"):
            return self._engine.probe(data)

    def profiling(self, folder: Path) -> contextlib.AbstractContextManager[None]:
        return self._engine.profiling(folder)

    def hugging_face_weights(self) -> Mapping[str, Any]:
        return dict(self._everywhere("hugging_face_weights"))

    def logits(self, tokens: Any) -> Any:
        return self._everywhere("logits", tokens.tolist())

    def _everywhere(self, call: str, *arguments: object) -> Any:
        with self._gang.all_doing(call, *arguments):
            return getattr(self._engine, call)(*arguments)


class Mirror:
    """The other side: what a rank does for each call. It reads the data for itself."""

    def __init__(self, job: RunJob, rank: int, stack: contextlib.ExitStack) -> None:
        self._job = job
        self._rank = rank
        self._stack = stack

    def do(self, call: str, arguments: list[Any]) -> None:
        job = self._job
        if call == "open":
            self._engine = self._stack.enter_context(_open(job, self._rank, *arguments))
        elif call == "prepare":
            self._data = prepare(job.run, job.inputs)
            self._updates = self._engine.updates(self._data)
        elif call == "update":
            next(self._updates)
        elif call in ("evaluate", "probe"):
            getattr(self._engine, call)(self._data)
        else:
            getattr(self._engine, call)(*arguments)

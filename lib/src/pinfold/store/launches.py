"""The ledger of launches. Each file has one writer and is written once, so none can be lost."""

import hashlib
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypedDict

from pinfold.spec.secrets import redact
from pinfold.store.documents import UnreadableError, damaged, read_as, sealed, write_document
from pinfold.store.location import Location
from pinfold.store.records import Harness, Row, without_timings
from pinfold.store.runs import Store

Writer = Literal["end", "background"]
"""Who reports on a launch's nodes: its launcher as it ends, or the process that it left behind."""


class LaunchStart(TypedDict):
    id: str
    experiment: str
    verb: str
    started: float
    note: str | None
    scale: str | None
    options: list[str]
    harness: Harness
    code: dict[str, str]
    """The hash of each of the experiment's files, by relative path."""
    withheld: list[str]
    """The files that were not copied, because they hold a secret."""


class LaunchedNode(TypedDict):
    name: str
    id: str
    kind: str
    state: str
    final: Row
    winner: str | None
    verdict: str | None
    message: str | None


class LaunchEnd(TypedDict):
    state: Literal["done", "failed", "interrupted", "detached"]
    nodes: list[LaunchedNode]


class StoredLaunch(NamedTuple):
    start: LaunchStart
    end: LaunchEnd | None
    background: LaunchEnd | None


def new_launch_id() -> str:
    return uuid.uuid4().hex[:12]


class Ledger:
    def __init__(self, store: Store) -> None:
        self._folder = store.location / "launches"
        self._code = self._folder / "code"

    def write_start(self, start: LaunchStart) -> None:
        write_document(self._folder / f"{start['id']}.json", sealed(start))

    def write_end(
        self,
        launch_id: str,
        writer: Writer,
        state: str,
        summaries: Iterable[Mapping[str, Any]],
        secrets: dict[str, str],
    ) -> None:
        nodes = [
            {key: summary.get(key) for key in LaunchedNode.__annotations__}
            | {"final": without_timings(summary["final"])}
            | {"message": summary["message"] and redact(summary["message"], secrets)}
            for summary in summaries
        ]
        file = self._folder / f"{launch_id}.{writer}.json"
        write_document(file, sealed({"state": state, "nodes": nodes}))

    def launches(self) -> Iterator[StoredLaunch | UnreadableError]:
        """Yield each launch in no order, and an error in place of one whose files are damaged."""
        names = set(self._folder.names())

        def read[T](shape: type[T], name: str) -> T | None:
            return (
                read_as(shape, self._folder / name, must_be_sealed=True) if name in names else None
            )

        for launch_id, _, ending in (name.partition(".") for name in names):
            try:
                if ending == "json" and (start := read(LaunchStart, f"{launch_id}.json")):
                    ends = (read(LaunchEnd, f"{launch_id}.{w}.json") for w in ("end", "background"))
                    yield StoredLaunch(start, *ends)
            except UnreadableError as error:
                yield error

    def has_code(self, content: bytes) -> bool:
        file = self._code_file(content)
        return file.exists() and (file.read() == content if file.local else True)

    def put_code(self, content: bytes) -> None:
        """Keep a file. It is not among the store's objects, which an earlier `gc` would delete."""
        self._code_file(content).write(content)

    def read_code(self, sha256: str) -> bytes:
        file = self._code / sha256
        if not (sha256.isalnum() and file.exists()):
            raise damaged(file, "it is missing", "Copy the store with its launches/.")
        if hashlib.sha256(content := file.read()).hexdigest() != sha256:
            raise damaged(file, "its content does not have its hash", "Restore it from a backup.")
        return content

    def _code_file(self, content: bytes) -> Location:
        return self._code / hashlib.sha256(content).hexdigest()

"""The layout of a store, and what can be read off a node's folder."""

import contextlib
import hashlib
import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from pinfold.spec.errors import InputError, describe_error
from pinfold.spec.job import Job
from pinfold.spec.node import Node
from pinfold.spec.paths import check_path
from pinfold.store import claims
from pinfold.store.append_log import appended
from pinfold.store.checkpoints import CheckpointShelf
from pinfold.store.documents import (
    Document,
    UnreadableError,
    damaged,
    decode_as,
    digest,
    is_as_sealed,
    read_document,
    sealed,
    write_document,
)
from pinfold.store.location import Location
from pinfold.store.metrics import latest_metrics, latest_rows, steady_speed
from pinfold.store.records import Attempt, Record, Row, State
from pinfold.store.submissions import Submissions

FINAL_STATES = ("done", "diverged")
RUN_ID = re.compile(r"[0-9a-f]{16}")
ARTIFACTS = "artifacts"
PARTIAL_OUTPUT = "out.partial-"
_OTHER_STORE = "Fix that, or choose another with --store."
_SOUND_RECORDS: set[bytes] = set()
"""The hashes of finished records that have passed their checks, which cost more than parsing."""


@dataclass(frozen=True)
class Status:
    state: State
    metrics: Row = field(default_factory=dict)
    message: str | None = None
    record: Record | None = None
    job: Document | None = None
    """What a scheduler says of the run's latest job, if it was asked."""

    @property
    def step(self) -> int:
        return int(self.metrics.get("step") or 0)


@dataclass(frozen=True)
class NodeFolder:
    location: Location

    @classmethod
    def open(cls, url: str) -> "NodeFolder":
        return cls(Store.open(url).location)

    @property
    def store(self) -> "Store":
        return Store(Location.parse(str(self.location).rpartition("/")[0] or "/"))

    @property
    def output(self) -> Location:
        """The folder that an artifact's function wrote, valid once the record says `done`."""
        return self.location / "out"

    @property
    def freed_mark(self) -> Location:
        return self.location / "freed.json"

    @property
    def published_marks(self) -> Location:
        """The folder with a file for each name under which the node has been published."""
        return self.location / "published"

    @property
    def stop_request(self) -> Location:
        return self.store.stop_request(self.location.name)

    @property
    def metrics(self) -> Location:
        return appended(self.location / "metrics.jsonl")

    @property
    def checkpoints(self) -> CheckpointShelf:
        return CheckpointShelf(self.location / "checkpoints")

    @property
    def claims(self) -> Location:
        return self.location / "claims"

    @property
    def logs(self) -> Location:
        return self.location / "logs"

    @property
    def submissions(self) -> Submissions:
        return Submissions(self.location / "submissions")

    def gang(self, name: str) -> Location:
        """Return the file that holds rank 0's address until the job's other ranks have joined."""
        return self.location / "gangs" / f"{name}.json"

    def tasks(self, submission: int) -> Location:
        """Return the folder in which the tasks of a job report their progress."""
        return self.location / "tasks" / str(submission)

    def log(self, attempt: int, rank: int | str = 0) -> Location:
        return appended(self.logs / f"attempt-{attempt}-rank-{rank}.log")

    def read_record(self) -> Record | None:
        file = self.location / "record.json"
        try:
            content = file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if (fingerprint := hashlib.sha256(content).digest()) in _SOUND_RECORDS:
            return cast(Record, json.loads(content))
        record = decode_as(Record, content, file)
        if flaw := _flaw(record):
            raise damaged(file, flaw)
        if not is_as_sealed(record):
            record["edited"] = True  # Saved in the record, since the next write seals it anew.
        elif record["state"] in FINAL_STATES:
            _SOUND_RECORDS.add(fingerprint)
        return record

    def record(self) -> Record:
        if (record := self.read_record()) is None:
            raise InputError(f"There is no run at {self.location}: it has no record.json.")
        return record

    def attempts(self) -> list[Attempt]:
        return record["attempts"] if (record := self.read_record()) else []

    def write_record(self, record: Record) -> None:
        write_document(self.location / "record.json", sealed(record))

    def latest(self, record: Record | None) -> Row:
        """Return the last value of each metric. The record supplies the seldom logged ones."""
        return (record["final"] if record else {}) | latest_metrics(self.metrics)

    def speed(self, record: Record) -> float | None:
        """Return the steady tokens a second: the record's, or else that of the latest steps."""
        if record["state"] != "running" and "tokens_per_second" in record:
            return record["tokens_per_second"]
        return steady_speed(latest_rows(self.metrics), first_steps(record))

    def status(self) -> Status:
        """Return where the run stands. A record that cannot be read is reported, not raised."""
        try:
            record = self.read_record()
            if record and record["state"] in FINAL_STATES:
                return Status(record["state"], record["final"], record.get("message"), record)
            if claims.holder(self.claims):
                message = record.get("message") if record and record["state"] == "running" else None
                return Status("running", self.latest(record), message, record)
            # Its holder may have finished between the two reads.
            record = self.read_record()
        except UnreadableError as error:
            return Status("failed", message=str(error))
        if record is None:
            return Status("planned")
        if record["state"] == "running":
            step = max(self.checkpoints.steps(), default=0)
            goal = "start over" if is_artifact(record) else f"resume from step {step}"
            message = f"Its worker ended without notice. Launch it again to {goal}."
            return Status("stopped", self.latest(record), message, record)
        return Status(record["state"], record["final"], record.get("message"), record)


@dataclass(frozen=True)
class Store:
    location: Location

    @classmethod
    def open(cls, url: str) -> "Store":
        check_path(url, "The store")
        if url.startswith("memory://"):
            raise InputError("A memory:// store ends with one process. Give a folder or a URL.")
        return cls(Location.parse(url))

    def run(self, run_id: str) -> NodeFolder:
        return NodeFolder(self.location / run_id)

    @property
    def artifacts(self) -> "Store":
        """A store within this one, where a harness that knows only runs does not look."""
        return Store(self.location / ARTIFACTS)

    def find(self, id_or_path: str) -> NodeFolder:
        if not RUN_ID.fullmatch(id_or_path):
            return NodeFolder.open(id_or_path)
        artifact = self.artifacts.run(id_or_path)
        return artifact if artifact.location.exists() else self.run(id_or_path)

    def home_for(self, node: Node) -> "Store":
        """Return the part of this store that holds nodes of this kind."""
        return self if node.trains else self.artifacts

    def run_ids(self) -> list[str]:
        return [name for name in self.location.names() if RUN_ID.fullmatch(name)]

    def folders(self) -> list[NodeFolder]:
        """Return the folders of this store's runs and artifacts."""
        return [store.run(run_id) for store in (self, self.artifacts) for run_id in store.run_ids()]

    def object(self, sha256: str) -> Location:
        """Return the place of a file that runs were launched with, by the hash of its content."""
        return self.location / "objects" / sha256

    @property
    def packages(self) -> Location:
        """The folder of locked wheels that `pinfold packages push` fills."""
        return self.location / "packages"

    @property
    def shared_cache(self) -> Location:
        """The store's cache of shards of tokens and of maps. All of it can be made again."""
        return self.location / "cache"

    def source_digest(self, path: str) -> str | None:
        """Return the hash that a remote source had when any machine last launched a run on it."""
        note = read_document(self._source_note(path), ["sha256"])
        return str(note["sha256"]) if note else None

    def note_source(self, path: str, sha256: str) -> None:
        write_document(self._source_note(path), {"path": path, "sha256": sha256})

    def _source_note(self, path: str) -> Location:
        return self.location / "sources" / f"{digest(path)[:32]}.json"

    def stand_in(self, run_id: str) -> Location:
        """Return the file that names the finished run which `--reuse` took in this run's place."""
        return self.location / "reused" / f"{run_id}.json"

    def waiting(self, run_id: str) -> Location:
        """Return the folder that a background launcher claims until it starts the run."""
        return self.location / "waiting" / run_id

    def stop_request(self, run_id: str) -> Location:
        return self.location / "stop-requests" / run_id

    def request_stop(self, run_id: str) -> None:
        write_document(self.stop_request(run_id), {"at": time.time()})

    def clear_stop_request(self, run_id: str, made_before: float) -> None:
        try:
            request = read_document(self.stop_request(run_id), ["at"])
        except UnreadableError:
            request = {"at": 0}
        if request and request["at"] < made_before:
            self.stop_request(run_id).remove()

    def check_reachable(self) -> None:
        with self._explaining("read", _OTHER_STORE):
            (self.location / "stop-requests").names()

    def check_writable(self, fix: str = _OTHER_STORE) -> None:
        probe = self.location / f".probe-{uuid.uuid4().hex}"
        with self._explaining("write to", fix):
            probe.write(b"pinfold")
            probe.remove()

    @contextlib.contextmanager
    def _explaining(self, action: str, fix: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            raise InputError(
                f"Cannot {action} the store {self.location}: {describe_error(error).rstrip('.')}. "
                + fix
            ) from error


def _flaw(record: Record) -> str | None:
    """Return what a record lacks for its kind of node, beyond the shape that all records have."""
    spec, inputs = record["spec"], {"lock", "harness"}
    if is_artifact(record):
        keys, is_described = ["files"], "function" in spec
    else:
        keys, inputs = ["steps", "exports"], {*inputs, "train", "tokenizer"}
        is_described = all(isinstance(spec.get(part), dict) for part in ("model", "data", "train"))
    for key in keys:
        if key not in record:
            return f"it lacks {key}"
    is_whole = is_described and inputs <= record["inputs"].keys()
    return None if is_whole else "its spec or its inputs are incomplete"


def is_artifact(record: Mapping[str, object]) -> bool:
    return record.get("kind") == "artifact"


def is_dirty(header: Mapping[str, Any]) -> bool:
    """Return whether a node was made with a working copy of the harness or of a lab package."""
    origins = [header.get("harness", {}), *header.get("lab", {}).values()]
    return any(origin.get("dirty") for origin in origins)


def folder_of(job: Job) -> NodeFolder:
    store = Store.open(job.store)
    return store.home_for(job.node).run(job.id)


def first_steps(record: Record) -> set[int]:
    """Return the first step of each attempt, and of a shorter run that this run continues."""
    attempts = record["attempts"]
    return {1, *(attempt["start_step"] + 1 for attempt in attempts if "start_step" in attempt)}


def export_name(step: int, total_steps: int) -> str:
    return "hf" if step == total_steps else f"hf-step-{step}"

"""Changes to a run's record. Only the holder of the run's claim makes them."""

import datetime
import threading
from collections.abc import Mapping
from typing import Any, cast

from pinfold.store.claims import Claim
from pinfold.store.records import Attempt, Outputs, Record, State
from pinfold.store.runs import NodeFolder, is_artifact


class RecordWriter:
    def __init__(self, folder: NodeFolder, claim: Claim, record: Record) -> None:
        self.folder = folder
        self.claim = claim
        self.record = record
        self.is_attempting = False
        self._writing = threading.RLock()

    @property
    def attempt(self) -> Attempt:
        return self.record["attempts"][-1]

    def begin_attempt(self, details: Mapping[str, Any]) -> None:
        attempts = self.record["attempts"]
        if attempts and attempts[-1]["outcome"] == "running":
            attempts[-1]["outcome"] = "lost"
        started = {"number": len(attempts) + 1, "outcome": "running", "started": _now()}
        has_stalled = attempts and attempts[-1].get("interrupted_by") == "stall"
        message = f"It was restarted. {attempts[-1].get('message')}" if has_stalled else None
        attempts.append(cast(Attempt, started | dict(details)))
        self.is_attempting = True
        self.update(state="running", message=message)

    def note(self, **details: Any) -> None:
        """Add to what the record says of this attempt."""
        self.attempt.update(cast(Attempt, details))
        self.update()

    def end_attempt(self, state: State, message: str | None = None, **fields: Any) -> None:
        with self._writing:
            self.attempt.update({"outcome": state, "message": message, "ended": _now()})
            self.update(state=state, message=message, **fields)
            self.is_attempting = False

    def update(self, **fields: Any) -> None:
        with self._writing:
            self.record.update(cast(Record, fields))
            self.claim.confirm()
            self.folder.write_record(self.record)


def new_record(header: Mapping[str, Any]) -> Record:
    outputs: Outputs = {"weights_sha256": None, "exports": {}}
    if is_artifact(header):
        outputs = {"files": {}}
    initial = {"state": "planned", "message": None, **outputs, "final": {}, "attempts": []}
    return cast(Record, {**header, **initial})


def record_crash(folder: NodeFolder, message: str) -> None:
    """Say in the record why a worker ended, if it died too suddenly to say so itself."""
    if claim := Claim.acquire(folder.claims):
        try:
            record = folder.read_record()
            if record and record["state"] == "running":
                writer = RecordWriter(folder, claim, record)
                writer.end_attempt("failed", message, final=folder.latest(record))
        finally:
            claim.release()


def _now() -> str:
    # These times decide which of two results is current, and small nodes end in the same second.
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")

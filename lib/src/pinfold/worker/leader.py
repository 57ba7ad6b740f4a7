"""Rank 0 of a job, from start to end: claim the node, do the work, and say how it went."""

import contextlib
import os
import platform
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from pinfold.runner.failures import explain
from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import (
    BUSY_EXIT_CODE,
    HANDOVER_FILE,
    INTERRUPTED_EXIT_CODE,
    STALLED_EXIT_CODE,
    TUNING_VARIABLES,
    Job,
)
from pinfold.spec.secrets import redact, secret_values
from pinfold.store import records
from pinfold.store.attempts import RecordWriter, new_record
from pinfold.store.claims import LEASE_SECONDS, Claim
from pinfold.store.records import FinalFields, State
from pinfold.store.runs import folder_of
from pinfold.worker.gang import Gang
from pinfold.worker.log import logging_to
from pinfold.worker.ranks import Ranks
from pinfold.worker.stopping import Stop

_RECEIPT_SECONDS = _NOTING_SECONDS = 60.0
_STALL_RESTARTS = 2
"""The most restarts after stalls in a row, with no new checkpoint between them."""
_HOW_IT_RAN = ("execution", "checkpoints", "resources")
"""Settings that are not in the id, and so may differ between attempts."""


@dataclass(frozen=True)
class Ending:
    state: State
    message: str | None = None
    fields: FinalFields = field(default_factory=FinalFields)
    """Further fields to write into the record."""
    is_paused: bool = False
    """Whether the work stopped where it was asked to, whatever signal has come since."""


@dataclass(frozen=True)
class WorkContext:
    """The record writer, ranks and stop signal that the leader hands to the work."""

    writer: RecordWriter
    ranks: Ranks
    stop: Stop
    on_stall: Callable[[str], object]
    """A callback that any thread may give a reason, to end the attempt and restart the ranks."""
    is_restart: bool = False
    """Whether an earlier attempt of the same job has begun the work."""


class Work(Protocol):
    """The work of one kind of node. Every rank makes it from the job and a scratch folder."""

    def has_finished(self, attempt: WorkContext) -> bool: ...

    def carry_out(self, attempt: WorkContext) -> Ending:
        """Do the work on rank 0. All that it prints goes to the attempt's log."""

    def follow(self, ranks: Ranks) -> None:
        """Do the work on a rank other than 0."""


class Leader:
    def __init__(
        self,
        job: Job,
        work: Work,
        report: Callable[[str], object],
        leave: Callable[[int], object] = os._exit,
    ) -> None:
        """`report` tells the launcher or the job's output why the job failed.

        `leave` ends the process with an exit code, or starts it again for `STALLED_EXIT_CODE`.
        """
        self._leave, self._leaving = leave, threading.RLock()
        self._job = job
        self._work = work
        self._report = report
        self._folder = folder_of(job)
        self._stop = Stop()
        self._gang = Gang(self._stop.on_signal)
        self._writer: RecordWriter | None = None
        self._close_log: Callable[[], object] = lambda: None

    def lead(self) -> int:
        """Gather the ranks, claim the node, do the work, and return the exit code."""
        try:
            self._gang.gather(self._folder, self._job.placement)
            code = self._work_if_free()
        except Exception as error:
            self._gang.await_cause()
            self._leaving.acquire()  # The error may come from a restart that is under way.
            who = "Rank 0: " if self._job.placement.ranks > 1 else ""
            self._fail(who + explain(error, self._job.secrets))
            code = 1
        if self._writer:
            self._writer.claim.release()
        self._gang.dismiss(0 if code == BUSY_EXIT_CODE else code)
        return code

    def _work_if_free(self) -> int:
        job, folder = self._job, self._folder
        submission = current_submission(job)
        if submission is None:
            return 0
        claim = self._claim()
        if claim is None:
            self._report("Another worker holds this run.")
            return BUSY_EXIT_CODE
        claim.keep_alive(on_lost=lambda: os._exit(BUSY_EXIT_CODE))
        self._writer = RecordWriter(folder, claim, new_record(job.header))
        writer = self._writer
        writer.record = folder.read_record() or writer.record
        self._gang.on_failure = self._abort
        if job.is_follow_up:  # It is no attempt at the run, whose state stays as it is.
            self._gang.watch()
            with self._logging("export-rank-{rank}.log"):
                self._work.carry_out(WorkContext(writer, self._gang, self._stop, self._restart))
            return 0
        gang = job.placement.gang
        earlier = [past for past in writer.record["attempts"] if gang and past.get("gang") == gang]
        has_begun = any("start_step" in past for past in earlier)
        attempt = WorkContext(writer, self._gang, self._stop, self._restart, has_begun)
        if self._work.has_finished(attempt):
            return 0
        writer.begin_attempt(self._placement(submission))
        self._gang.watch()
        if earlier:
            reached = max(folder.checkpoints.steps(), default=0)
            _check_retries(without_progress(earlier, reached), job.placement.retries)
        return self._attempt(attempt)

    def _attempt(self, attempt: WorkContext) -> int:
        writer = attempt.writer
        self._stop.listen(self._folder.stop_request)
        with self._logging(self._folder.log(writer.attempt["number"], "{rank}").name):
            end = self._work.carry_out(attempt)
        self._leaving.acquire()
        if end.state == "failed":
            self._fail(end.message or "")
            return 1
        is_scheduled = self._job.placement.submission
        cause = self._stop.cause if end.state == "stopped" and is_scheduled else None
        if cause in (None, "request") or end.is_paused:
            writer.end_attempt(end.state, end.message, **end.fields)
            return 0
        writer.attempt["interrupted_by"] = cause
        writer.end_attempt(end.state, f"Interrupted by the scheduler ({cause}).", **end.fields)
        if cause == "time limit":
            Path(HANDOVER_FILE).touch()
        return INTERRUPTED_EXIT_CODE

    def _claim(self) -> Claim | None:
        # After a preemption, the last worker's lease has yet to run out.
        patience = 2 * LEASE_SECONDS if self._job.placement.submission else 0
        deadline = time.monotonic() + patience
        while not (claim := Claim.acquire(self._folder.claims)) and time.monotonic() < deadline:
            time.sleep(1)
        return claim

    def _logging(self, name: str) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        self._gang.decide(lambda: name)
        log = logging_to(self._folder.logs / name.format(rank=0), self._job.secrets)
        self._close_log = stack.enter_context(log)
        self._gang.meet()
        return stack

    def _fail(self, message: str) -> None:
        self._report(message)
        with contextlib.suppress(Exception):
            if (writer := self._writer) and writer.is_attempting:
                writer.end_attempt("failed", message, final=self._folder.latest(writer.record))

    def _abort(self, message: str, is_lost: bool) -> None:
        """Record a rank's failure and exit, from a watcher's thread.

        The main thread cannot, since it waits in a collective that will never end.
        """
        try:
            self._fail(message)
            self._close_log()
            if self._writer:
                self._writer.claim.release()
        finally:
            code = INTERRUPTED_EXIT_CODE if is_lost else 1
            self._gang.tell_to_exit(code)
            os._exit(code)

    def _restart(self, why: str) -> None:
        """Restart the ranks in place, without queueing again. The watchdog's thread calls this."""
        self._leaving.acquire()
        # A worker that has been told to stop must not restart.
        code = INTERRUPTED_EXIT_CODE if self._stop.is_set() else STALLED_EXIT_CODE
        try:
            # What has stalled may be the store itself.
            noting = threading.Thread(target=self._note_stall, args=(why,), daemon=True)
            noting.start()
            noting.join(_NOTING_SECONDS)
            if self._stop.cause == "time limit":
                Path(HANDOVER_FILE).touch()
        finally:
            self._gang.dismiss(code)
            self._leave(code)

    def _note_stall(self, why: str) -> None:
        if writer := self._writer:
            writer.attempt["interrupted_by"] = "stall"
            writer.end_attempt("stopped", why, final=self._folder.latest(writer.record))
            self._close_log()
            writer.claim.release()

    def _placement(self, submission: Mapping[str, Any]) -> dict[str, object]:
        job, secrets = self._job, secret_values(self._job.secrets)
        forwarded, spec = job.placement.environment or {}, job.node.to_dict()
        return {
            "launch": job.launch,
            "cluster": job.placement.cluster,
            "submission": job.placement.submission,
            "gang": job.placement.gang,
            "job": submission.get("job"),
            "host": self._gang.hosts[0],
            "hosts": self._gang.hosts,
            "pid": os.getpid(),
            "python": platform.python_version(),
            # One id may be taken up by a later harness, if nothing that a worker imports differs.
            "harness": job.header["harness"]["rev"],
            **{name: spec[name] for name in _HOW_IT_RAN if name in spec},
            "environment": {
                name: redact(value, secrets)
                for name, value in os.environ.items()
                if name.startswith(TUNING_VARIABLES)
            },
            "forwarded": {name: redact(value, secrets) for name, value in forwarded.items()},
            "secrets": list(job.secrets),
        }


def current_submission(job: Job) -> Mapping[str, Any] | None:
    """Return the job's submission, or None if a later submission or a stop has overtaken it.

    A local worker has no submission, and gets an empty mapping.
    """
    number, folder = job.placement.submission, folder_of(job)
    if number is None:
        return {}
    deadline = time.monotonic() + _RECEIPT_SECONDS
    # The launcher adds the scheduler's answer a moment after the job is submitted.
    while (latest := folder.submissions.latest()) and latest["number"] == number:
        if latest["end"] and "array" in latest:
            return None  # It was stopped before its task began.
        if latest["end"] and not latest["job"]:
            return None  # Its launcher thinks it was refused, so nobody could watch or stop it.
        if latest["job"] or time.monotonic() > deadline:
            return None if not job.is_follow_up and folder.stop_request.exists() else latest
        time.sleep(0.5)
    if latest is None:
        raise PinfoldError(f"This node does not see the store {job.store}.")
    return None


def without_progress(attempts: Sequence[records.Attempt], reached: int) -> list[records.Attempt]:
    """Return the attempts since the last that saved a checkpoint, which is at step `reached`."""
    progressed = [
        n for n, attempt in enumerate(attempts) if attempt.get("start_step", reached) < reached
    ]
    return list(attempts[max(progressed, default=-1) + 1 :])


def _check_retries(fruitless: Sequence[records.Attempt], retries: int) -> None:
    stalls = [attempt for attempt in fruitless if attempt.get("interrupted_by") == "stall"]
    if len(stalls) > _STALL_RESTARTS:
        raise PinfoldError(
            f"It stalled {len(stalls)} times with no new checkpoint. {stalls[-1].get('message')} "
            "If it is only slow, raise execution.stall_minutes."
        )
    if (restarts := len(fruitless) - len(stalls)) > retries:
        raise PinfoldError(
            f"The job was interrupted {restarts} times with no new checkpoint, and the profile "
            f"allows {retries} retries. Launch it again to go on from its checkpoint."
        )

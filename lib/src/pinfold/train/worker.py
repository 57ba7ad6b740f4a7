"""Rank 0 of a job, from start to end: claim the run, do the work, and say how it went."""

import contextlib
import os
import platform
import time
from collections.abc import Callable
from pathlib import Path

from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import (
    BUSY_EXIT_CODE,
    HANDOVER_FILE,
    INTERRUPTED_EXIT_CODE,
    TUNING_VARIABLES,
    Job,
)
from pinfold.spec.secrets import redact, secret_values
from pinfold.store.attempts import RecordWriter, new_record
from pinfold.store.claims import LEASE_SECONDS, Claim
from pinfold.store.documents import Document
from pinfold.store.runs import FINAL_STATES, Store
from pinfold.train.exporting import export_checkpoint
from pinfold.train.failures import explain
from pinfold.train.gang import Gang
from pinfold.train.log import logging_to
from pinfold.train.mirror import open_mirrored
from pinfold.train.stopping import Stop
from pinfold.train.supervisor import Supervisor

_RECEIPT_SECONDS = 60.0


class Leader:
    def __init__(self, job: Job, report: Callable[[str], object]) -> None:
        """`report` tells the launcher or the job's output why the job failed."""
        self._job = job
        self._report = report
        self._store = Store.open(job.store)
        self._folder = self._store.run(job.id)
        self._stop = Stop()
        self._gang = Gang(self._stop.on_signal)
        self._writer: RecordWriter | None = None
        self._close_log: Callable[[], object] = lambda: None

    def work(self) -> int:
        """Returns the exit code."""
        try:
            self._gang.gather(self._folder, self._job.placement)
            code = self._work_if_free()
        except Exception as error:
            self._gang.await_cause()
            self._fail("Rank 0: " * (self._job.placement.ranks > 1) + explain(error, self._job))
            code = 1
        if self._writer:
            self._writer.claim.release()
        self._gang.dismiss(0 if code == BUSY_EXIT_CODE else code)
        return code

    def _work_if_free(self) -> int:
        job, folder = self._job, self._folder
        submission = self._submission()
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
        if job.action == "export":
            self._gang.watch()
            with self._logging("export-rank-{rank}.log"), open_mirrored(job, self._gang) as engine:
                export_checkpoint(engine, job, writer)
            return 0
        earlier = [
            attempt
            for attempt in writer.record["attempts"]
            if submission and attempt.get("submission") == submission["number"]
        ]
        if any("start_step" in attempt for attempt in earlier):
            # The job has gone back to the chosen step once, and must not at every restart.
            job = job.replace(step=None)
        if job.step is None and writer.record["state"] in FINAL_STATES:
            return 0
        writer.begin_attempt(self._placement(submission))
        self._gang.watch()
        # A handover before a time limit is planned, and loses nothing unless it made no step.
        restarts = sum(not _is_handover(attempt) for attempt in earlier)
        if restarts > job.placement.retries:
            raise PinfoldError(
                f"The job was interrupted {restarts} times, and the profile allows "
                f"{job.placement.retries} retries. Launch it again to go on from its checkpoint."
            )
        return self._attempt(job, writer)

    def _attempt(self, job: Job, writer: RecordWriter) -> int:
        self._stop.listen(self._store.stop_request(job.id))
        with (
            self._logging(self._folder.log(writer.attempt["number"], "{rank}").name),
            open_mirrored(job, self._gang) as engine,
        ):
            supervisor = Supervisor(job, writer, self._stop)
            # After rank 0, so that the others find the tokens in the shared cache.
            with self._gang.all_doing("prepare"):
                pass
            state, message, fields = supervisor.train(engine)
            writer.attempt["end_step"] = engine.step
        cause = self._stop.cause if state == "stopped" and job.placement.submission else None
        if cause in (None, "request") or writer.attempt["end_step"] >= (
            job.stop_at or float("inf")
        ):
            writer.end_attempt(state, message, **fields)
            return 0
        writer.attempt["interrupted_by"] = cause
        writer.end_attempt(state, f"Interrupted by the scheduler ({cause}).", **fields)
        if cause == "time limit":
            Path(HANDOVER_FILE).touch()
        return INTERRUPTED_EXIT_CODE

    def _submission(self) -> Document | None:
        """Empty for a local worker. None if a later one, or a stop, has overtaken this job."""
        number, submissions = self._job.placement.submission, self._folder.submissions
        if number is None:
            return {}
        deadline = time.monotonic() + _RECEIPT_SECONDS
        # The launcher adds the scheduler's answer a moment after the job is in.
        while (latest := submissions.latest()) and latest["number"] == number:
            if latest["end"] and not latest["job"]:
                return None  # Its launcher took it for refused, so nobody could watch or stop it.
            if latest["job"] or time.monotonic() > deadline:
                stopped = self._job.action == "train" and self._store.stop_request(self._job.id)
                return None if stopped and stopped.exists() else latest
            time.sleep(0.5)
        if latest is None:
            raise PinfoldError(f"This node does not see the store {self._job.store}.")
        return None

    def _claim(self) -> Claim | None:
        # After a preemption, the last worker's lease has yet to run out.
        patience = 2 * LEASE_SECONDS if self._job.placement.submission else 0
        deadline = time.monotonic() + patience
        while not (claim := Claim.acquire(self._folder.claims)) and time.monotonic() < deadline:
            time.sleep(1)
        return claim

    def _logging(self, name: str) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        with self._gang.all_doing("log", name):
            log = logging_to(self._folder.logs / name.format(rank=0), self._job.secrets)
            self._close_log = stack.enter_context(log)
        return stack

    def _fail(self, message: str) -> None:
        self._report(message)
        with contextlib.suppress(Exception):
            if (writer := self._writer) and writer.is_attempting:
                writer.end_attempt("failed", message, final=self._folder.latest(writer.record))

    def _abort(self, message: str, is_lost: bool) -> None:
        """From a watcher's thread: ours is in a collective that will never end."""
        try:
            self._fail(message)
            self._close_log()
            if self._writer:
                self._writer.claim.release()
        finally:
            code = INTERRUPTED_EXIT_CODE if is_lost else 1
            self._gang.tell_to_exit(code)
            os._exit(code)

    def _placement(self, submission: Document) -> Document:
        job, secrets = self._job, secret_values(self._job.secrets)
        forwarded = job.placement.environment or {}
        return {
            "cluster": job.placement.cluster,
            "submission": job.placement.submission,
            "job": submission.get("job"),
            "host": self._gang.hosts[0],
            "hosts": self._gang.hosts,
            "pid": os.getpid(),
            "python": platform.python_version(),
            "execution": job.run.execution.to_dict(),
            "checkpoints": job.run.checkpoints.to_dict(),
            "environment": {
                name: redact(value, secrets)
                for name, value in os.environ.items()
                if name.startswith(TUNING_VARIABLES)
            },
            "forwarded": {name: redact(value, secrets) for name, value in forwarded.items()},
            "secrets": list(job.secrets),
        }


def _is_handover(attempt: Document) -> bool:
    progressed = attempt.get("end_step", 0) > attempt.get("start_step", 0)
    return bool(attempt.get("interrupted_by") == "time limit" and progressed)

"""Seeing a list of jobs through, beside any other launcher on the same store."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pinfold.dispatch.awaiting import is_over
from pinfold.dispatch.backends import SchedulerError
from pinfold.dispatch.interrupts import Interrupts
from pinfold.dispatch.submitting import Submission, submit
from pinfold.dispatch.tracking import LocalJob, SubmittedJob, Tracked
from pinfold.pins.lock import Lock
from pinfold.spec.cluster import Cluster
from pinfold.spec.job import Job
from pinfold.store.documents import Document
from pinfold.store.outages import riding_out
from pinfold.store.runs import FINAL_STATES, Status, Store

_POLL_SECONDS = 0.1
_REMOTE_SECONDS = 5.0
_log = logging.getLogger(__name__)


class Display(Protocol):
    def show(self, job: Job, status: Status, ended: bool) -> None: ...


@dataclass
class Sweep:
    store: Store
    cluster: Cluster
    lock: Lock
    interrupts: Interrupts
    display: Display
    after: Sequence[Document] = ()
    force: bool = False
    """Take a job for ended when its scheduler cannot be asked."""
    failures: dict[str, str] = field(default_factory=dict)
    """By run id."""
    profile: str | None = None
    """What `--cluster` was given, for a command that the user is to type."""

    def run(
        self,
        jobs: Sequence[Job],
        wait: bool = True,
        on_start: Callable[[Job], object] = lambda _: None,
    ) -> None:
        """A job that fails does not hold up the others. Without `wait`, submitting is enough.

        `on_start` is called as a job leaves the list, whether it has started or need not.
        """
        self._pending = list(jobs)
        self._active: list[Tracked] = []
        self._announced: set[str] = set()
        self._start_due = self._display_due = 0.0
        self._pause = 0.25 if self.store.location.local else _REMOTE_SECONDS
        try:
            with self.interrupts.listening(), riding_out():
                while (self._pending or (self._active and wait)) and not self.interrupts.urgent:
                    self._collect()
                    if self.interrupts.asked:
                        self._pending.clear()
                        self._active = [one for one in self._active if one.leave(self.profile)]
                    if started := self._start_one():
                        on_start(started)
                    else:
                        time.sleep(_POLL_SECONDS)
        finally:
            for one in self._active:
                one.close()

    def _collect(self) -> None:
        is_due = time.monotonic() >= self._display_due
        if is_due:
            self._display_due = time.monotonic() + self._pause
        for one in list(self._active):
            if end := one.poll():
                self._active.remove(one)
                if end.again:
                    self._pending.insert(0, one.job)
                    self._start_due = time.monotonic() + self._pause
                    continue
                if end.failure:
                    self.failures[one.job.id] = end.failure
            if end or is_due:
                self._show(one.job, one.status, bool(end))

    def _start_one(self) -> Job | None:
        """Returns the job that has left the list, if one has."""
        is_full = len(self._active) >= (run_limit(self.cluster) or float("inf"))
        if not self._pending or is_full or time.monotonic() < self._start_due:
            return None
        self.after = [awaited for awaited in self.after if not is_over(awaited)]
        for job in self._pending:
            if self._is_settled(job) or (not self.after and self._take(job)):
                self._pending.remove(job)
                return job
        if self.after:
            self._announce(f"Waiting for {self.after[0]['label']} to end.")
        else:
            job = self._pending[0]
            self._announce(f"{job.run.label} is with another launcher; waiting.")
            self._show(job, self.store.run(job.id).status, False)
        is_remote = self.after and "pid" not in self.after[0] and not self.cluster.is_this_machine
        self._start_due = time.monotonic() + (_REMOTE_SECONDS if is_remote else self._pause)
        return None

    def _is_settled(self, job: Job) -> bool:
        if job.action != "train":
            return False
        finished = self.store.run(job.id).status().state in FINAL_STATES and job.step is None
        return finished or self.store.stop_request(job.id).exists()

    def _take(self, job: Job) -> bool:
        """Adopt the run's live job, or start one. False if another launcher's worker has it."""
        folder, label = self.store.run(job.id), job.run.label
        earlier, last = folder.submissions.count(), Submission.latest(folder)
        try:
            is_live = last and last.is_live(assume_ended=self.force)
        except SchedulerError as error:
            self.failures[job.id] = (
                f"Its last job may still be live, and its scheduler cannot be asked. {error} "
                "Try again, or pass --force to start it all the same."
            )
            return True
        if last and is_live:
            _log.info(
                "%s is already job %s on %s, and keeps the options that it was launched with.",
                *(label, last.id, last.cluster.name),
            )
            self._active.append(SubmittedJob(job, last))
            return True
        if folder.status().state == "running" and not _held_by_ended_job(last):
            return False
        if self.cluster.backend == "local":
            self._active.append(LocalJob(job, folder))
        elif submission := submit(job, self.cluster, self.lock, folder, earlier):
            if submission.id:
                _log.info("%s is job %s on %s.", label, submission.id, self.cluster.name)
            self._active.append(SubmittedJob(job, submission))
        else:
            return False
        self._start_due = time.monotonic() + self.cluster.stagger
        return True

    def _show(self, job: Job, read_status: Callable[[], Status], ended: bool) -> None:
        # A store that cannot be read for a progress line is no reason to kill a worker.
        with contextlib.suppress(Exception):
            self.display.show(job, read_status(), ended)

    def _announce(self, message: str) -> None:
        if message not in self._announced:
            self._announced.add(message)
            _log.info("%s", message)


def run_limit(cluster: Cluster) -> int | None:
    return cluster.max_runs or (1 if cluster.is_this_machine else None)


def _held_by_ended_job(last: Submission | None) -> bool:
    """Its lease has yet to run out, and the next worker will wait for that."""
    if not last or not last.document["end"] or not (attempts := last.attempts()):
        return False
    return last.made(attempts[-1])

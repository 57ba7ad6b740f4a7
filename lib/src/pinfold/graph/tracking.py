"""A job that a sweep has started or adopted, on this machine or on a cluster."""

import contextlib
import logging
import shlex
import time
from dataclasses import dataclass
from typing import Protocol

from pinfold.backends import JobState, SchedulerError
from pinfold.backends.local import LocalWorker
from pinfold.backends.submitting import Submission, merge
from pinfold.spec.job import BUSY_EXIT_CODE, Job
from pinfold.store.attempts import record_crash
from pinfold.store.runs import NodeFolder, Status

_LONGEST_POLL_SECONDS = 30.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class End:
    failure: str | None = None
    """Why, if the record may not say: a worker that met a full disk could not write it."""
    again: bool = False
    """The job has not been done, since another had the run."""


class Tracked(Protocol):
    job: Job

    def poll(self) -> End | None: ...

    def status(self) -> Status: ...

    def leave(self, profile: str | None) -> bool:
        """The launcher wants to end. Returns whether it should wait for `poll` all the same."""

    def close(self) -> None: ...


class LocalJob:
    def __init__(self, job: Job, folder: NodeFolder) -> None:
        self.job = job
        self._folder = folder
        self._worker: LocalWorker | None = LocalWorker(job)
        self._stopping = False

    def poll(self) -> End | None:
        if not self._worker or (code := self._worker.poll()) is None:
            return None
        failure, self._worker = self._worker.close(), None
        if code in (0, BUSY_EXIT_CODE) or (self._stopping and code < 0):
            return End(again=code == BUSY_EXIT_CODE)
        with contextlib.suppress(OSError):
            record_crash(self._folder, failure)
        return End(failure)

    def status(self) -> Status:
        return self._folder.status()

    def leave(self, profile: str | None) -> bool:
        if self._worker and not self._stopping:
            self._stopping = True
            self._worker.stop()
            _log.info("Stopping after a checkpoint. Press Ctrl-C again to stop at once.")
        return True

    def close(self) -> None:
        if self._worker:
            self._worker.close()


class SubmittedJob:
    def __init__(self, job: Job, submission: Submission) -> None:
        self.job = job
        self._submission = submission
        self._found = JobState("queued")
        self._since = self._due = time.monotonic()
        self._has_warned = False

    def poll(self) -> End | None:
        """Asks less and less often: a scheduler is shared with many people."""
        now = time.monotonic()
        if now < self._due:
            return None
        self._due = now + min(_LONGEST_POLL_SECONDS, 1 + (now - self._since) / 30)
        try:
            self._found, self._has_warned = self._submission.poll(), False
        except SchedulerError as error:
            if not self._has_warned:
                _log.warning("warning: %s Job %s goes on.", error, self._submission.id)
            self._has_warned = True
        if self._found.is_live:
            return None
        if self._submission.document["action"] != self.job.action:
            return End(again=True)
        # On a run that was done before, the record cannot show that this job came to nothing.
        is_unrecorded = self.job.action == "export" or (
            self.job.rewinds and not self._submission.attempts()
        )
        failed = is_unrecorded and self._found.state not in ("succeeded", "forgotten")
        return End(self._found.detail if failed else None)

    def status(self) -> Status:
        return merge(self._submission.folder.status(), self._submission, self._found)

    def leave(self, profile: str | None) -> bool:
        label, job = self.job.node.label, self._submission.id
        launcher = self.job.launcher
        program = ["pinfold", "run", launcher["experiment"]] if launcher else ["launch.py"]
        # The profile has the store's S3 settings.
        cluster = ["--cluster", profile or self.job.placement.cluster]
        stop = [*program, "stop", "--only", self.job.id, *cluster, "--store", self.job.store]
        _log.info("%s goes on as job %s. `%s` ends it.", label, job, shlex.join(stop))
        return False

    def close(self) -> None:
        pass

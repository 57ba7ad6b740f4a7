"""Seeing a list of jobs through, one at a time, beside any other launcher on the same store."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence

from pinfold.dispatch.interrupts import Interrupts
from pinfold.dispatch.local import LocalWorker
from pinfold.spec.job import BUSY_EXIT_CODE, Job
from pinfold.store.attempts import record_crash
from pinfold.store.runs import FINAL_STATES, Store

_POLL_SECONDS = 0.25
_log = logging.getLogger(__name__)


class Sweep:
    def __init__(
        self, store: Store, interrupts: Interrupts, show_progress: Callable[[Job, bool], None]
    ) -> None:
        self._store = store
        self._interrupts = interrupts
        self._show_progress = show_progress
        self.failures: dict[str, str] = {}
        """By run id. A worker that met a full disk could not write this into its record."""

    def run(self, jobs: Sequence[Job]) -> None:
        """A job that fails or diverges does not hold up the others."""
        pending = list(jobs)
        awaited: set[str] = set()
        with self._interrupts.listening():
            while pending and not self._interrupts.asked:
                job = next((job for job in pending if not self._is_taken(job)), None)
                if job is None:
                    if pending[0].id not in awaited:
                        awaited.add(pending[0].id)
                        _log.info("%s is with another launcher; waiting.", pending[0].run.label)
                    self._show_progress(pending[0], False)
                    time.sleep(_POLL_SECONDS)
                elif self._is_settled(job) or self._work(job):
                    pending.remove(job)
                else:
                    time.sleep(_POLL_SECONDS)

    def _is_taken(self, job: Job) -> bool:
        return self._store.run(job.id).status().state == "running"

    def _is_settled(self, job: Job) -> bool:
        if job.action != "train":
            return False
        finished = self._store.run(job.id).status().state in FINAL_STATES and job.step is None
        return finished or self._store.stop_request(job.id).exists()

    def _work(self, job: Job) -> bool:
        """Run a worker to its end. False if another process got the run first."""
        worker = LocalWorker(job)
        stopping = False
        try:
            while (code := worker.wait(_POLL_SECONDS)) is None and not self._interrupts.urgent:
                self._show_progress(job, False)
                if self._interrupts.asked and not stopping:
                    stopping = True
                    worker.stop()
                    _log.info("Stopping after a checkpoint. Press Ctrl-C again to stop at once.")
        finally:
            failure = worker.close()
        if code == BUSY_EXIT_CODE:
            return False
        if code and not (stopping and code < 0):
            self.failures[job.id] = failure
            with contextlib.suppress(OSError):
                record_crash(self._store.run(job.id), failure)
        self._show_progress(job, True)
        return True

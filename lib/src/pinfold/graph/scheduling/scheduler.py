"""Running a list of jobs to their end, beside any other launcher on the same store."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pinfold.analysis.progress import phase_of
from pinfold.backends import Backend, SchedulerError, Tracked, backend_for
from pinfold.backends.local.backend import LocalBackend, LocalJob
from pinfold.backends.scheduled import ScheduledBackend, SubmittedJob
from pinfold.backends.submitting import Request, Submission
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import job_kind_of
from pinfold.graph.scheduling.arrays import array_room, jobs_like, request_if_free
from pinfold.graph.scheduling.cores import has_room, with_its_share
from pinfold.graph.scheduling.dependencies import Awaited, is_over
from pinfold.graph.scheduling.frontier import Frontier
from pinfold.graph.scheduling.interrupts import Interrupts
from pinfold.processes.starting import wait_for_any
from pinfold.spec.cluster import Cluster
from pinfold.spec.job import Job
from pinfold.store.outages import riding_out
from pinfold.store.runs import Status, folder_of

_POLL_SECONDS = 0.1
_REMOTE_POLL_SECONDS = 5.0
_log = logging.getLogger(__name__)


class Display(Protocol):
    def show(self, job: Job, status: Status, ended: bool) -> None: ...


class _Overlap(NamedTuple):
    """A job that is about to end, and the job that may start beside it."""

    ending: Job
    next_job: Job


@dataclass
class Scheduler:
    context: LaunchContext
    interrupts: Interrupts
    display: Display
    after: Sequence[Awaited] = ()
    frontier: Frontier | None = None
    """The waiting nodes, which give further jobs as their dependencies end."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why each job failed, by id."""

    @property
    def cluster(self) -> Cluster:
        return self.context.cluster

    @property
    def has_waiting_nodes(self) -> bool:
        return bool(self.frontier and self.frontier.waiting)

    def run(
        self,
        jobs: Sequence[Job],
        wait: bool = True,
        on_change: Callable[[Sequence[Job]], object] = lambda _: None,
    ) -> None:
        """Start the jobs and follow them to their end, or without `wait` only submit them.

        A job that fails does not hold up the others. `on_change` is told the jobs that have yet to
        start, whenever they may have changed.
        """
        self._pending = list(jobs)
        self.context.is_interrupted = lambda: self.interrupts.asked
        self._active: list[Tracked] = []
        self._announced: set[str] = set()
        self._overlap: _Overlap | None = None
        self._weighed: set[tuple[str, str, str]] = set()
        """What `_weigh_overlap` has decided: a job's id and phase, and the next job's id."""
        self._start_due = self._display_due = 0.0
        self._pause = 0.25 if self.context.store.location.local else _REMOTE_POLL_SECONDS
        self._on_change, self._has_news = on_change, False
        self.context.meanwhile = self._while_tokenizing
        try:
            with self.interrupts.listening(), riding_out():
                while self._has_work(wait) and not self.interrupts.urgent:
                    if not self._take_turn():
                        self._warm_up_next()  # The last fork server may have been used up.
                        self._sleep()
        finally:
            self.context.meanwhile = lambda: None
            for tracked in self._active:
                tracked.close()

    def _take_turn(self, with_runs: bool = True) -> bool:
        """Collect the jobs that have ended, and start one. Return whether anything changed."""
        before = len(self._pending) + len(self._active)
        self._collect()
        if self.interrupts.asked:
            self._leave()
        started = self._start_one()
        has_shrunk = len(self._pending) + len(self._active) < before
        self._has_news |= has_shrunk
        if has_changed := bool(started or self._has_news):
            if self._has_news and self.frontier and not self.interrupts.asked:
                # After a turn without runs it stays set, so that the next full turn plans them.
                self._has_news = not with_runs
                for job in self.frontier.advance(self._busy, with_runs):
                    self._pending.append(job)
            else:
                self._has_news = False
            self._warm_up_next()
            self._on_change(self._pending)
        return has_changed

    def _while_tokenizing(self) -> None:
        self.context.meanwhile, self._has_news = lambda: None, True
        try:
            self._take_turn(with_runs=False)
        finally:
            self.context.meanwhile = self._while_tokenizing

    def _busy(self) -> set[str]:
        return {job.id for job in (*self._pending, *(tracked.job for tracked in self._active))}

    def _has_work(self, wait: bool) -> bool:
        has_follow_up = any(tracked.job.has_follow_up for tracked in self._active)
        awaits = self._active and (wait or self.has_waiting_nodes or has_follow_up)
        return bool(self._pending or self._has_news or awaits)

    def _leave(self) -> None:
        self._pending.clear()
        self._active = [tracked for tracked in self._active if tracked.leave(self.context.profile)]

    def _collect(self) -> None:
        is_due = time.monotonic() >= self._display_due
        if is_due:
            self._display_due = time.monotonic() + self._pause
        for tracked in list(self._active):
            if end := tracked.poll():
                self._active.remove(tracked)
                if end.again:
                    self._pending.insert(0, tracked.job)
                    self._start_due = time.monotonic() + self._pause
                    continue
                if end.failure:
                    self.failures[tracked.job.id] = end.failure
                elif follow_up := job_kind_of(tracked.job.node).follow_up(tracked.job):
                    self._pending.insert(0, follow_up)
            if (
                (end or is_due)
                and (status := self._show(tracked.job, tracked.status, bool(end)))
                and not end
            ):
                self._weigh_overlap(tracked.job, phase_of(tracked.job, status, ended=False))

    def _start_one(self) -> Job | None:
        """Start the next pending job, or drop it if it is not needed. Return that job, if any."""
        if time.monotonic() < self._start_due:
            return None
        active = [tracked.job for tracked in self._active]
        startable = (job for job in list(self._pending) if self._has_room_for(job, active))
        if not (first := next(startable, None)):
            return None
        self.after = [awaited for awaited in self.after if not is_over(awaited)]
        for job in itertools.chain([first], startable):
            if self._is_settled(job) or (not self.after and self._take(job)):
                self._pending.remove(job)
                return job
            if len(self._active) > len(active):  # The rest of its array has started without it.
                return self._active[-1].job
        if self.after:
            self._announce(f"Waiting for {self.after[0]['label']} to end.")
        else:
            self._announce(f"{first.node.label} is with another launcher; waiting.")
            self._show(first, folder_of(first).status, False)
        is_remote = self.after and "pid" not in self.after[0] and not self.cluster.is_this_machine
        self._start_due = time.monotonic() + (_REMOTE_POLL_SECONDS if is_remote else self._pause)
        return None

    def _has_room_for(self, job: Job, active: Sequence[Job]) -> bool:
        if self._overlap and self._overlap.next_job is job:
            active = [other for other in active if other is not self._overlap.ending]
        return has_room(self.cluster, active, job)

    def _weigh_overlap(self, job: Job, phase: str) -> None:
        """Decide, once for each phase, whether the next run may start beside this job."""
        following = next((other for other in self._pending if other.node.trains), None)
        is_only_run = sum(tracked.job.node.trains for tracked in self._active) == 1
        if (
            following
            and is_only_run
            and (pair := (job.id, phase, following.id)) not in self._weighed
        ):
            self._weighed.add(pair)
            if job_kind_of(job.node).can_overlap(self.cluster, job, phase, following):
                self._overlap = _Overlap(job, following)

    def _backend_for(self, job: Job) -> Backend:
        return backend_for(job_kind_of(job.node).cluster_of(self.context, job))

    def _warm_up_next(self) -> None:
        is_timed = any(tracked.job.is_timed for tracked in self._active)
        for job in self._pending[:1] if self._active else ():
            backend = self._backend_for(job)
            if job.framework_modules and not is_timed and isinstance(backend, LocalBackend):
                backend.expect(self._with_its_share(job))

    def _sleep(self) -> None:
        """Wait for the next look at the jobs, or until a forked worker ends."""
        local = (tracked for tracked in self._active if isinstance(tracked, LocalJob))
        wait_for_any([process for job in local for process in job.processes], _POLL_SECONDS)

    def _with_its_share(self, job: Job) -> Job:
        return with_its_share(self.cluster, job, len(self._pending) + len(self._active))

    def _is_settled(self, job: Job) -> bool:
        """Return whether a job is no longer needed, since its node has ended or was stopped."""
        if job.is_follow_up:
            return False
        folder = folder_of(job)
        has_ended = not job.rewinds and job_kind_of(job.node).has_ended(folder, folder.status())
        return has_ended or folder.stop_request.exists()

    def _take(self, job: Job) -> bool:
        """Adopt a node's live job or start one. Return False if another launcher has the node."""
        folder, label = folder_of(job), job.node.label
        earlier, last = folder.submissions.count(), Submission.latest(folder)
        try:
            is_live = last and last.is_live(assume_ended=self.context.force)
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
        backend, lock = self._backend_for(job), self.context.lock
        started: Sequence[Tracked]
        if isinstance(backend, ScheduledBackend) and (others := self._companions_of(job)):
            started = backend.start_together([Request(job, folder, earlier), *others], lock)
        else:
            alone = backend.start(self._with_its_share(job), lock, folder, earlier)
            started = [alone] if alone else []
        companions = {tracked.job.id for tracked in started} - {job.id}
        self._pending = [other for other in self._pending if other.id not in companions]
        self._active += started
        if started:
            self._start_due = time.monotonic() + self.cluster.stagger
        return len(started) > len(companions)

    def _companions_of(self, job: Job) -> list[Request]:
        """Return the requests of the pending jobs that can go into one array with this job."""
        room = array_room(self.cluster, len(self._active)) - 1
        alike = jobs_like(job, self._pending)
        free = map(request_if_free, itertools.filterfalse(self._is_settled, alike))
        return list(itertools.islice(filter(None, free), room))

    def _show(self, job: Job, read_status: Callable[[], Status], ended: bool) -> Status | None:
        # A store that cannot be read for a progress line is no reason to kill a worker.
        with contextlib.suppress(Exception):
            self.display.show(job, status := read_status(), ended)
            return status
        return None

    def _announce(self, message: str) -> None:
        if message not in self._announced:
            self._announced.add(message)
            _log.info("%s", message)


def _held_by_ended_job(last: Submission | None) -> bool:
    """Return whether a node's latest attempt belongs to a job that has ended.

    That job's lease has yet to run out, and the next worker will wait until it does.
    """
    if not last or not last.document["end"] or not (attempts := last.attempts()):
        return False
    return last.made(attempts[-1])

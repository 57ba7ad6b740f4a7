"""What the back ends with a queue share: each job is recorded in the store, and then polled."""

import abc
import hashlib
import logging
import shlex
import time
from collections.abc import Iterator, Sequence

from pinfold.backends import End, JobState, SchedulerError
from pinfold.backends.bundle import Bundle, make_bundle
from pinfold.backends.submitting import Request, Submission, merge, submit
from pinfold.project.locks.lock import Lock
from pinfold.spec.cluster import Cluster
from pinfold.spec.job import Job
from pinfold.store.documents import Document
from pinfold.store.runs import NodeFolder, Status

_LONGEST_POLL_SECONDS = 30.0
_log = logging.getLogger(__name__)


class ScheduledBackend[C: Cluster](abc.ABC):
    """The base class of the back ends that hand jobs to a scheduler.

    A `job` is what `submit` returned: JSON, with the `id` that the scheduler's tools take.
    """

    def __init__(self, cluster: C) -> None:
        self._cluster = cluster

    @abc.abstractmethod
    def request(self, bundle: Bundle) -> Document:
        """Return all that `submit` sends beside the bundle's files. This needs no client."""

    @abc.abstractmethod
    def submit(self, bundle: Bundle) -> Document: ...

    @abc.abstractmethod
    def poll(self, job: Document) -> JobState: ...

    @abc.abstractmethod
    def output(self, job: Document) -> str:
        """Return the end of what the job printed outside its attempts' logs."""

    @abc.abstractmethod
    def cancel(self, job: Document) -> None: ...

    def problems(self) -> Iterator[str]:
        return iter(())

    def close(self) -> None:  # noqa: B027  (not every scheduler has a connection)
        pass

    def describe(self, job: Job, lock: Lock, folder: NodeFolder) -> Document:
        earlier = folder.submissions.count() if folder.location.local else 0
        bundle = make_bundle(
            Request(job, folder, earlier).numbered_job, self._cluster, lock, dry=True
        )
        request = self.request(bundle)
        texts = {
            name: content.decode()
            if name.endswith((".sh", ".json"))
            else f"{len(content):,} bytes, SHA-256 {hashlib.sha256(content).hexdigest()}"
            for name, content in bundle.files.items()
        }
        return request | {"files": request.get("files", {}) | texts}

    def start(
        self, job: Job, lock: Lock, folder: NodeFolder, earlier: int
    ) -> "SubmittedJob | None":
        return next(iter(self.start_together([Request(job, folder, earlier)], lock)), None)

    def start_together(self, requests: Sequence[Request], lock: Lock) -> list["SubmittedJob"]:
        """Submit functions as one array. Those that another launcher has taken are left out."""
        submitted = submit(requests, self._cluster, lock)
        jobs = [request.job for request in requests if request.job.id in submitted]
        if jobs and (number := submitted[jobs[0].id].id):
            label = jobs[0].node.label
            what = (
                f"{label} and {len(jobs) - 1} more are the array" if jobs[1:] else f"{label} is job"
            )
            _log.info("%s %s on %s.", what, number, self._cluster.name)
        return [SubmittedJob(job, submitted[job.id]) for job in jobs]


class SubmittedJob:
    def __init__(self, job: Job, submission: Submission) -> None:
        self.job = job
        self._submission = submission
        self._found = JobState("queued")
        self._since = self._due = time.monotonic()
        self._has_warned = False

    def poll(self) -> End | None:
        """Return how the job ended, if it has. Poll ever less often, as schedulers are shared."""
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
        is_unrecorded = self.job.is_follow_up or (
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

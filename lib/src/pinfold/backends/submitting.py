"""Handing a job to a scheduler, once, and finding it again from any shell."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

from pinfold.backends import JobState, SchedulerError, backend_for, cluster_from
from pinfold.backends.bundle import Bundle, make_bundle
from pinfold.project.locks.lock import Lock
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError
from pinfold.spec.job import RANK_DIED, TASK_PREFIX, Job, first_error
from pinfold.spec.secrets import redact, secret_values
from pinfold.store import claims
from pinfold.store.documents import Document, UnreadableError, damaged, digest, write_document
from pinfold.store.records import Attempt, JobEnd, Record, SettingsJson, State, SubmissionRecord
from pinfold.store.runs import FINAL_STATES, NodeFolder, Status

_ARRAY_POLL_SECONDS = 1.0
_arrays: dict[str, tuple[float, JobState]] = {}
"""The last state of each array, with when it expires. All of an array's nodes poll for it."""


class Scheduler(Protocol):
    """The calls that a submission makes on a scheduler. `ScheduledBackend` describes them."""

    def submit(self, bundle: Bundle) -> Document: ...

    def poll(self, job: Document) -> JobState: ...

    def output(self, job: Document) -> str: ...

    def cancel(self, job: Document) -> None: ...


def scheduler_of(cluster: Cluster) -> Scheduler:
    if not cluster.has_queue:
        raise SchedulerError(f"{cluster.name} has no scheduler to ask.")
    return cast(Scheduler, backend_for(cluster))


@dataclass
class Submission:
    folder: NodeFolder
    document: SubmissionRecord

    @classmethod
    def latest(cls, folder: NodeFolder) -> "Submission | None":
        document = folder.submissions.latest()
        return cls(folder, document) if document else None

    @property
    def cluster(self) -> Cluster:
        try:
            return cluster_from(self.document["cluster"])
        except InputError as error:
            raise damaged(self.folder.submissions.folder, str(error)) from None

    @property
    def backend(self) -> Scheduler:
        return scheduler_of(self.cluster)

    @property
    def id(self) -> str:
        return str((self.document["job"] or {}).get("id", ""))

    def poll(self) -> JobState:
        """Return the job's state, and record its end in the store, since schedulers forget."""
        submissions = self.folder.submissions
        if not self.document["job"] and not self.document["end"]:
            if claims.holder(submissions.claims):
                return JobState("queued", "being submitted")
            reread = submissions.read(self.document["number"], "own_launcher" in self.document)
            self.document = reread or self.document
        if end := self.document["end"]:
            return JobState(end["state"], end["detail"])
        if not self.document["job"]:
            return JobState("forgotten", "Its launcher ended while it submitted the job.")
        is_task = "array" in self.document
        job_state = self._poll_task() if is_task else self.backend.poll(self.document["job"])
        if job_state.state in ("failed", "forgotten"):
            job_state = dataclasses.replace(job_state, detail=self._explain(job_state.detail))
        # Not "forgotten": another site's Slurm says that of a job that is alive and well.
        if not job_state.is_live and job_state.state != "forgotten":
            self.document["end"] = {"state": job_state.state, "detail": job_state.detail}
            with contextlib.suppress(OSError):  # A store that we may only read.
                submissions.write(self.document)
        return job_state

    def is_live(self, assume_ended: bool = False) -> bool:
        """Return whether the job is queued or running.

        If the scheduler cannot be asked, raise, unless the worker has left or `assume_ended` is
        set.
        """
        try:
            return self.poll().is_live
        except SchedulerError:
            if assume_ended or self.worker_has_left():
                return False
            raise

    def worker_has_left(self) -> bool:
        """Return whether an attempt has ended in a way that no restart follows."""
        attempts = self.attempts()
        if not attempts or attempts[-1].get("interrupted_by"):
            return False
        return attempts[-1]["outcome"] != "running" or not self.made(attempts[-1])

    def made(self, attempt: Attempt) -> bool:
        """Return whether an attempt that began after this submission belongs to its job.

        An experiment's own launcher knows of no job, so its attempts are matched by cluster.
        """
        if self.document.get("own_launcher"):
            return bool(attempt.get("cluster") == self.document["cluster"]["name"])
        return bool(attempt.get("submission") == self.document["number"])

    def attempts(self) -> list[Attempt]:
        return self.attempts_in(self.folder.read_record())

    def attempts_in(self, record: Record | None) -> list[Attempt]:
        """Return the record's attempts that began after the job was submitted."""
        return record["attempts"][self.document["attempts_before"] :] if record else []

    def output(self) -> str:
        text = self.backend.output(self.document["job"]) if self.document["job"] else ""
        return redact(text, secret_values(self.cluster.secrets))

    def cancel(self) -> None:
        """Cancel the job, or take this node off its array."""
        if not self.document["job"]:
            return
        if "array" in self.document:
            # Its task reads this as it starts, and ends at once.
            self.document["end"] = {"state": "cancelled", "detail": "It was taken off its array."}
            self.folder.submissions.write(self.document)
        else:
            self.backend.cancel(self.document["job"])

    def cancel_array_if_ended(self) -> None:
        """Take this node's array off the queue, if none of its tasks has work left."""
        job = self.document["job"]
        if job and self._has_array_ended() and self.backend.poll(job).is_live:
            self.backend.cancel(job)

    def describe(self, state: JobState | None) -> Document:
        job = {key: value for key, value in (self.document["job"] or {}).items() if key != "local"}
        return {
            **job,
            "cluster": self.cluster.name,
            "backend": self.cluster.backend,
            "submission": self.document["number"],
            "run": self.document.get("run"),
            "state": state.state if state else "unknown",
            "detail": state.detail if state else "",
        }

    def _poll_task(self) -> JobState:
        """Return the state of a node in an array, of which the scheduler knows only the whole."""
        job, asked = self.document["job"] or {}, time.monotonic()
        if (key := digest(job)) not in _arrays or asked > _arrays[key][0]:
            array_state = self.backend.poll(job)
            # Modal is asked about each task in turn, and that must not take all of our time.
            pause = max(_ARRAY_POLL_SECONDS, 10 * (time.monotonic() - asked))
            _arrays[key] = (time.monotonic() + pause, array_state)
        array_state = _arrays[key][1]
        stored = self.folder.submissions.read(self.document["number"])
        if stored and (end := stored["end"]):  # Another shell has stopped it.
            return JobState(end["state"], end["detail"])
        if self.worker_has_left():
            return JobState("succeeded")
        if array_state.state == "running" and not self.attempts():
            return JobState("queued", "Its task of the array has yet to start.")
        return array_state

    def _has_array_ended(self) -> bool:
        """Return whether every node of this one's array has ended, or has left it."""
        store, job = self.folder.store, self.document["job"]
        first = store.run(self.document["array"]["first"]).submissions
        listing = (first.read(number) for number in range(first.count(), 0, -1))
        if not (head := next((entry for entry in listing if entry and entry["job"] == job), None)):
            return False
        for node in head["array"]["nodes"]:
            other = Submission.latest(store.run(node))
            if other and other.document["job"] == job and other.poll().is_live:
                return False
        return True

    def _explain(self, detail: str) -> str:
        with contextlib.suppress(SchedulerError):
            lines = [line for line in self.output().splitlines() if line.strip()]
            if "array" in self.document:  # The other tasks' errors start with their nodes' names.
                prefix = f"{self.document.get('run')}: "
                lines = [line for line in lines if prefix in line or TASK_PREFIX not in line]
            return first_error(lines) or " ".join([detail, *lines[-1:]])[:800]
        return detail


class Request(NamedTuple):
    """A job to submit."""

    job: Job
    folder: NodeFolder
    earlier: int
    """How many submissions the node had when it was found to have no live job."""

    @property
    def numbered_job(self) -> Job:
        number = self.earlier + 1
        placement = self.job.placement.replace(submission=number, gang=f"submission-{number}")
        return self.job.replace(placement=placement)


def submit(requests: Sequence[Request], cluster: Cluster, lock: Lock) -> dict[str, Submission]:
    """Submit one job, or several functions as one array. Return the submissions by node id.

    A node is left out if another launcher has submitted it since it was counted, or is about to.
    """
    with contextlib.ExitStack() as held:
        claimed = [request for request in requests if _claim(request, held)]
        if not claimed:
            return {}
        jobs = [request.numbered_job for request in claimed]
        submissions = [
            Submission(request.folder, _new_document(request, cluster)) for request in claimed
        ]
        job = jobs[0] if len(jobs) == 1 else _as_array(jobs, submissions)
        bundle = make_bundle(job, cluster, lock)
        # Record it before submitting, so that if we die, the next launcher's job overtakes it.
        for submission in submissions:
            submission.folder.submissions.write(submission.document)
        answer, end = None, None
        try:
            answer = scheduler_of(cluster).submit(bundle)
        except SchedulerError as error:
            detail = redact(f"The job was not submitted. {error}", secret_values(job.secrets))
            end = JobEnd(state="failed", detail=detail)
        for submission in submissions:
            submission.document.update({"job": answer, "end": end})
            submission.folder.submissions.write(submission.document)
        return {job.id: submission for job, submission in zip(jobs, submissions, strict=True)}


def _claim(request: Request, held: contextlib.ExitStack) -> bool:
    if not (claim := claims.Claim.acquire(request.folder.submissions.claims)):
        return False
    claim.keep_alive(on_lost=lambda: None)
    held.callback(claim.release)
    return request.folder.submissions.count() == request.earlier


def _new_document(request: Request, cluster: Cluster) -> SubmissionRecord:
    document: SubmissionRecord = {
        "number": request.earlier + 1,
        "action": request.job.action,
        "run": request.job.node.label,
        "cluster": _readable_by_older_pins(cluster),
        "submitted": time.time(),
        "attempts_before": len(request.folder.attempts()),
        "job": None,
        "end": None,
    }
    if request.job.launcher:
        document["own_launcher"] = True
    return document


def _as_array(jobs: Sequence[Job], submissions: Sequence[Submission]) -> Job:
    """Return the job that stands for all of these, whose own jobs go into the store.

    In the bundle, they would all be copied to each task by some schedulers.
    """
    first, numbers = jobs[0], {job.id: job.placement.submission for job in jobs}
    for task, (job, submission) in enumerate(zip(jobs, submissions, strict=True)):
        submission.document["array"] = {"task": task, "first": first.id}
        file = submission.folder.submissions.job_file(submission.document["number"])
        write_document(file, {"job": job.to_dict()})
    submissions[0].document["array"]["nodes"] = list(numbers)
    return first.replace(array=numbers, placement=first.placement.replace(tasks=len(jobs)))


def _readable_by_older_pins(cluster: Cluster) -> SettingsJson:
    def without_unset(values: SettingsJson) -> SettingsJson:
        kept = {key: value for key, value in values.items() if value is not None}
        return {k: without_unset(v) if isinstance(v, dict) else v for k, v in kept.items()}

    return without_unset(cluster.as_stored().to_dict())


def live_status(folder: NodeFolder) -> Status:
    """Return the stored status, completed by the scheduler: only it sees queues and dead nodes."""
    status = _with_job(folder)
    if status.state not in ("running", *FINAL_STATES) and (who := waiter(folder)):
        return dataclasses.replace(status, message=f"It is waiting to start, in {who}.")
    return status


def waiter(folder: NodeFolder) -> str | None:
    """Describe the background launcher that is waiting to start the run, if there is one."""
    store, run_id = folder.store, folder.location.name
    with contextlib.suppress(UnreadableError):
        holder = claims.holder(store.waiting(run_id))
        if holder and not store.stop_request(run_id).exists():
            return f"process {holder['pid']} on {holder['machine'].partition('/')[0]}"
    return None


def _with_job(folder: NodeFolder) -> Status:
    status = folder.status()
    try:
        submission = Submission.latest(folder)
        if not submission or not _is_current(submission, status):
            return status
        try:
            job_state = submission.poll()
        except SchedulerError as error:
            unknown = f"Could not ask {submission.cluster.name} about job {submission.id}. {error}"
            is_settled = status.state in FINAL_STATES or submission.worker_has_left()
            message = status.message if is_settled else unknown
            return dataclasses.replace(status, message=message, job=submission.describe(None))
    except UnreadableError as error:
        return dataclasses.replace(status, message=str(error))
    return merge(folder.status(), submission, job_state)


def merge(status: Status, submission: Submission, found: JobState) -> Status:
    """Return a node's status in the store, combined with the scheduler's state of its job.

    `status` must have been read after `found`: the job may have ended in between.
    """
    status = dataclasses.replace(status, job=submission.describe(found))
    attempts = submission.attempts_in(status.record)
    has_ended = bool(attempts) and attempts[-1]["outcome"] != "running"
    if submission.document["action"] == "export" or (has_ended and status.state in FINAL_STATES):
        return status
    if found.is_live:
        message = status.message if status.state == "running" else None
        return dataclasses.replace(status, state="running", message=message)
    if status.state in FINAL_STATES or (found.state == "forgotten" and status.state == "running"):
        return status
    if has_ended and not attempts[-1].get("interrupted_by"):
        message = status.message or ""
        if (
            found.state == "failed"
            and message.endswith(RANK_DIED)
            and RANK_DIED not in found.detail
        ):
            return dataclasses.replace(status, message=f"{message} {found.detail}")
        return status
    state: State = "failed" if found.state == "failed" and not has_ended else "stopped"
    message = f"{status.message} {found.detail}" if has_ended else found.detail or None
    return dataclasses.replace(status, state=state, message=message)


def _is_current(submission: Submission, status: Status) -> bool:
    """Return whether a submission is still current: no local worker has taken the run further."""
    later = submission.attempts_in(status.record)
    return not later or submission.made(later[-1])

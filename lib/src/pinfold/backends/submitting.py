"""Handing a job to a scheduler, once, and finding it again from any shell."""

import contextlib
import dataclasses
import time
from dataclasses import dataclass
from typing import Protocol, cast

from pinfold.backends import JobState, SchedulerError, backend_for, cluster_from
from pinfold.backends.bundle import Bundle, make_bundle
from pinfold.project.lock import Lock
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError
from pinfold.spec.job import Job, first_error
from pinfold.spec.secrets import redact, secret_values
from pinfold.store import claims
from pinfold.store.documents import Document, UnreadableError, damaged
from pinfold.store.records import Attempt, Record, State, SubmissionRecord
from pinfold.store.runs import FINAL_STATES, NodeFolder, Status


class Scheduler(Protocol):
    """As `ScheduledBackend` describes them."""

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
        """An end is written down, since schedulers forget."""
        submissions = self.folder.submissions
        if not self.document["job"] and not self.document["end"]:
            if claims.holder(submissions.claims):
                return JobState("queued", "being submitted")
            again = submissions.read(self.document["number"], "own_launcher" in self.document)
            self.document = again or self.document
        if end := self.document["end"]:
            return JobState(end["state"], end["detail"])
        if not self.document["job"]:
            return JobState("forgotten", "Its launcher ended while it submitted the job.")
        found = self.backend.poll(self.document["job"])
        if found.state in ("failed", "forgotten"):
            found = dataclasses.replace(found, detail=self._explain(found.detail))
        # Not "forgotten": another site's Slurm says that of a job that is alive and well.
        if not found.is_live and found.state != "forgotten":
            self.document["end"] = {"state": found.state, "detail": found.detail}
            with contextlib.suppress(OSError):  # A store that we may only read.
                submissions.write(self.document)
        return found

    def is_live(self, assume_ended: bool = False) -> bool:
        """Where the scheduler cannot be asked, the worker's last word will do. Else that raises."""
        try:
            return self.poll().is_live
        except SchedulerError:
            if assume_ended or self.worker_has_left():
                return False
            raise

    def worker_has_left(self) -> bool:
        """Whether an attempt has ended in a way that no restart follows."""
        attempts = self.attempts()
        if not attempts or attempts[-1].get("interrupted_by"):
            return False
        return attempts[-1]["outcome"] != "running" or not self.made(attempts[-1])

    def made(self, attempt: Attempt) -> bool:
        """Whether a later attempt is this job's. An experiment's own launcher knows of no job."""
        if self.document.get("own_launcher"):
            return bool(attempt.get("cluster") == self.document["cluster"]["name"])
        return bool(attempt.get("submission") == self.document["number"])

    def attempts(self) -> list[Attempt]:
        return self.attempts_in(self.folder.read_record())

    def attempts_in(self, record: Record | None) -> list[Attempt]:
        """Those that began after it was submitted."""
        return record["attempts"][self.document["attempts_before"] :] if record else []

    def output(self) -> str:
        text = self.backend.output(self.document["job"]) if self.document["job"] else ""
        return redact(text, secret_values(self.cluster.secrets))

    def cancel(self) -> None:
        if self.document["job"]:
            self.backend.cancel(self.document["job"])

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

    def _explain(self, detail: str) -> str:
        with contextlib.suppress(SchedulerError):
            lines = [line for line in self.output().splitlines() if line.strip()]
            return first_error(lines) or " ".join([detail, *lines[-1:]])[:800]
        return detail


def next_bundle(job: Job, cluster: Cluster, lock: Lock, earlier: int, dry: bool = False) -> Bundle:
    number = earlier + 1
    placement = job.placement.replace(submission=number, gang=f"submission-{number}")
    return make_bundle(job.replace(placement=placement), cluster, lock, dry)


def submit(
    job: Job, cluster: Cluster, lock: Lock, folder: NodeFolder, earlier: int
) -> Submission | None:
    """None if another launcher has submitted since we counted `earlier` jobs, or is about to."""
    claim = claims.Claim.acquire(folder.submissions.claims)
    if claim is None:
        return None
    claim.keep_alive(on_lost=lambda: None)
    try:
        if folder.submissions.count() != earlier:
            return None
        bundle = next_bundle(job, cluster, lock, earlier)
        document: SubmissionRecord = {
            "number": earlier + 1,
            "action": job.action,
            "run": job.node.label,
            "cluster": _readable_by_older_pins(cluster),
            "submitted": time.time(),
            "attempts_before": len(folder.attempts()),
            "job": None,
            "end": None,
        }
        if job.launcher:
            document["own_launcher"] = True
        # First, so that if we die now, the next launcher's job overtakes this one.
        folder.submissions.write(document)
        try:
            document["job"] = scheduler_of(cluster).submit(bundle)
        except SchedulerError as error:
            detail = redact(f"The job was not submitted. {error}", secret_values(job.secrets))
            document["end"] = {"state": "failed", "detail": detail}
        folder.submissions.write(document)
        return Submission(folder, document)
    finally:
        claim.release()


def _readable_by_older_pins(cluster: Cluster) -> Document:
    def without_unset(values: Document) -> Document:
        kept = {key: value for key, value in values.items() if value is not None}
        return {k: without_unset(v) if isinstance(v, dict) else v for k, v in kept.items()}

    return without_unset(cluster.as_stored().to_dict())


def live_status(folder: NodeFolder) -> Status:
    """What the store says, completed by the scheduler: only it knows of a queue or a dead node."""
    status = _with_job(folder)
    if status.state not in ("running", *FINAL_STATES) and (who := waiter(folder)):
        return dataclasses.replace(status, message=f"It is waiting to start, in {who}.")
    return status


def waiter(folder: NodeFolder) -> str | None:
    """The background launcher that has the run on its list."""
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
            found = submission.poll()
        except SchedulerError as error:
            unknown = f"Could not ask {submission.cluster.name} about job {submission.id}. {error}"
            is_settled = status.state in FINAL_STATES or submission.worker_has_left()
            message = status.message if is_settled else unknown
            return dataclasses.replace(status, message=message, job=submission.describe(None))
    except UnreadableError as error:
        return dataclasses.replace(status, message=str(error))
    return merge(folder.status(), submission, found)


def merge(status: Status, submission: Submission, found: JobState) -> Status:
    """`status` must have been read after `found`: the job may have ended in between."""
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
        return status
    state: State = "failed" if found.state == "failed" and not has_ended else "stopped"
    message = f"{status.message} {found.detail}" if has_ended else found.detail or None
    return dataclasses.replace(status, state=state, message=message)


def _is_current(submission: Submission, status: Status) -> bool:
    """False once a local worker has taken the run further."""
    later = submission.attempts_in(status.record)
    return not later or submission.made(later[-1])

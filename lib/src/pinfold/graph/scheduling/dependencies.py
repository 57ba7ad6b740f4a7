"""`--after`: a run, a scheduler's job or a process that must end before a sweep starts."""

import contextlib
import logging
from typing import Required, TypedDict

import psutil

from pinfold.backends import SchedulerError, cluster_from
from pinfold.backends.submitting import Submission, live_status, scheduler_of
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError, brief
from pinfold.store.documents import Document
from pinfold.store.processes import is_running
from pinfold.store.records import SettingsJson
from pinfold.store.runs import RUN_ID, NodeFolder, Store

_KINDS = ("run", "job", "pid")
_log = logging.getLogger(__name__)


class Awaited(TypedDict, total=False):
    """What `--after` names. It is JSON, so that a background launcher can wait for it too."""

    label: Required[str]

    # For a process.
    pid: int
    started: float

    # For a run: its folder.
    run: str

    # For a scheduler's job.
    cluster: SettingsJson
    job: Document


def find_awaited(text: str, cluster: Cluster, store: Store) -> Awaited:
    """Return a description of what `--after` names, for `is_over` to poll."""
    kind, _, name = text.strip().partition(":")
    if kind not in _KINDS:
        name = text.strip()
        kind = _guess(name, cluster)
    label = f"{kind} {name}"
    if kind == "pid":
        if not (name.isdecimal() and 0 < len(name) < 10):
            raise InputError(f"--after pid: takes a process id, not {brief(name)}.")
        try:
            started = psutil.Process(int(name)).create_time()
        except psutil.Error:
            _log.warning("warning: there is no process %s to wait for.", name)
            started = 0
        return Awaited(label=label, pid=int(name), started=started)
    if kind == "job":
        profile, job = _find_job(name, cluster, store)
        return Awaited(label=label, cluster=profile, job=job)
    folder = store.find(name)
    if not folder.location.names():
        raise InputError(
            f"--after: no run has been launched at {folder.location}. Give a run's id or path, "
            "job:ID or pid:ID."
        )
    return Awaited(label=label, run=str(folder.location))


def is_over(awaited: Awaited) -> bool:
    if "pid" in awaited:
        return not is_running(awaited)
    if "run" in awaited:
        status = live_status(NodeFolder.open(awaited["run"]))
        unknown = status.job and status.job["state"] == "unknown" and status.state == "planned"
        return status.state != "running" and not unknown
    with contextlib.suppress(SchedulerError):
        return not scheduler_of(cluster_from(awaited["cluster"])).poll(awaited["job"]).is_live
    return False


def _guess(name: str, cluster: Cluster) -> str:
    if name.isdecimal() and not RUN_ID.fullmatch(name):
        if cluster.has_numeric_job_ids:
            raise InputError(
                f"--after {name} may be a job or a process. Write job:{name} or pid:{name}."
            )
        return "pid"
    return "job" if name.startswith("fc-") or "/pinfold-" in name else "run"


def _find_job(job_id: str, cluster: Cluster, store: Store) -> tuple[SettingsJson, Document]:
    """Return the profile of a job's cluster, and the job as its scheduler knows it."""
    for folder in store.folders():
        submission = Submission.latest(folder)
        if submission and (job := submission.document["job"]) and submission.id == job_id:
            return submission.document["cluster"], job
    if cluster.is_this_machine or not job_id or job_id.startswith("-"):
        raise InputError(f"--after: no run in this store has the job {brief(job_id)}.")
    try:
        if scheduler_of(cluster).poll({"id": job_id}).state == "forgotten":
            _log.warning("warning: %s knows no job %s to wait for.", cluster.name, job_id)
    except SchedulerError as error:
        raise InputError(f"--after: {error}") from None
    return cluster.to_dict(), {"id": job_id}

"""Which jobs run side by side, and how they share this machine's cores."""

from collections.abc import Sequence

from pinfold.machine import usable_cores
from pinfold.spec.cluster import Cluster
from pinfold.spec.job import ArtifactJob, Job, ShardJob


def has_room(cluster: Cluster, active: Sequence[Job], job: Job) -> bool:
    """This machine takes one job that trains, and beside it functions up to its cores."""
    if cluster.max_runs or not cluster.is_this_machine:
        return len(active) < (cluster.max_runs or float("inf"))
    if not _cores_asked(job):
        return all(map(_cores_asked, active))
    used = sum(map(_cores_asked, active))
    return not used or used + _cores_asked(job) <= usable_cores()


def with_its_share(cluster: Cluster, job: Job, ready: int) -> Job:
    """Return a job as it is to start, as one of `ready` jobs that are running or could be."""
    if not cluster.is_this_machine or isinstance(job, ShardJob):  # A pool sizes its own threads.
        return job
    if isinstance(job, ArtifactJob) and _cores_asked(job):
        together = min(ready, cluster.max_runs or usable_cores())
        share = max(1, usable_cores() // together) if together > 1 else None
        placement = job.placement.replace(threads=job.artifact.resources.cpus or share)
    else:
        # A model keeps a thread for each core, since another number of threads rounds otherwise.
        placement = job.placement.replace(shares_cores=(cluster.max_runs or 1) > 1)
    return job if placement == job.placement else job.replace(placement=placement)


def _cores_asked(job: Job) -> int:
    """Return 0 for a job that takes the accelerators, or all the cores that it finds."""
    if isinstance(job, ArtifactJob) and not job.artifact.wants_accelerator:
        return job.workers if isinstance(job, ShardJob) else job.artifact.resources.cpus or 1
    return 0

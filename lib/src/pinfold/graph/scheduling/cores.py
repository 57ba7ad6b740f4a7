"""Which jobs run side by side, and how they share this machine's cores."""

from collections.abc import Sequence

from pinfold.machine import usable_cores
from pinfold.spec.cluster import Cluster
from pinfold.spec.job import Job


def has_room(cluster: Cluster, active: Sequence[Job], job: Job) -> bool:
    """Return whether a job may start beside the active ones.

    This machine takes one job that uses all of it, and beside that functions up to its cores.
    """
    if cluster.max_runs or not cluster.is_this_machine:
        return len(active) < (cluster.max_runs or float("inf"))
    if not job.cores:
        return all(other.cores for other in active)
    used = sum(other.cores for other in active)
    return not used or used + job.cores <= usable_cores()


def with_its_share(cluster: Cluster, job: Job, ready: int) -> Job:
    """Return a job with its share of the cores, among `ready` jobs that run or could run."""
    if not cluster.is_this_machine:
        return job
    if job.cores:
        together = min(ready, cluster.max_runs or usable_cores())
        return job.with_share(max(1, usable_cores() // together) if together > 1 else None)
    # A model keeps a thread for each core, since the number of threads changes the rounding.
    placement = job.placement.replace(shares_cores=(cluster.max_runs or 1) > 1)
    return job if placement == job.placement else job.replace(placement=placement)

"""Which jobs run side by side, and how they share this machine's cores."""

from collections.abc import Sequence

from pinfold.machine import usable_cores
from pinfold.preflight.devices import GIB
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import hardware_of, host_memory
from pinfold.preflight.nodes import export_node_gib, needs_of
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import ArtifactJob, Job, RunJob, ShardJob

_OVERLAP_MEMORY_SHARE = 0.5
"""The share of the host's memory that two runs may need together. Other programs get the rest."""


def has_room(cluster: Cluster, active: Sequence[Job], job: Job) -> bool:
    """This machine takes one job that trains, and beside it functions up to its cores."""
    if cluster.max_runs or not cluster.is_this_machine:
        return len(active) < (cluster.max_runs or float("inf"))
    if not _cores_asked(job):
        return all(map(_cores_asked, active))
    used = sum(map(_cores_asked, active))
    return not used or used + _cores_asked(job) <= usable_cores()


def can_overlap_export(cluster: Cluster, exporting: Job, job: Job) -> bool:
    """Return whether a run may start on this machine beside one that has only its export left.

    Both an export and a run's start keep about one core busy. An export on an accelerator still
    holds that device's memory, and a benchmark must have the machine to itself.
    """
    if not (isinstance(exporting, RunJob) and isinstance(job, RunJob)) or job.run.benchmark:
        return False
    if cluster.max_runs or not cluster.is_this_machine or job.action != "train":
        return False
    if exporting.action == "train" and exporting.id in job.shorter_runs:
        return False  # The longer run goes on from that one only once it is done.
    if (exporting.placement.platform or hardware_of(cluster, exporting.run).platform) != "cpu":
        return False
    try:
        needed_gib = _host_memory_gib(cluster, exporting) + _host_memory_gib(cluster, job)
    except PinfoldError:  # An estimate may call the experiment's code, which may have been edited.
        return False
    return needed_gib <= _OVERLAP_MEMORY_SHARE * host_memory() / GIB


def _host_memory_gib(cluster: Cluster, job: RunJob) -> float:
    if job.action == "export":
        return export_node_gib(job.run)
    hardware = hardware_of(cluster, job.run)
    training_gib = fit(job.run, hardware).memory_gib if hardware.platform == "cpu" else 0
    process_gib = needs_of(job.run, cluster, hardware, job.store).host_memory_gib
    return cluster.node_count * process_gib + (hardware.devices or 1) * training_gib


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

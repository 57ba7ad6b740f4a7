"""Starting the next run on this machine while the last one is exported."""

from pinfold.nodes.train.spec.job import RunJob
from pinfold.preflight.devices import GIB
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import hardware_of, host_memory
from pinfold.preflight.hosts import export_node_gib, host_needs
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import Job

_OVERLAP_MEMORY_SHARE = 0.5
"""The share of the host's memory that two runs may need together. Other programs get the rest."""
_SHORT_CHECK_FLOPS = 1e10
"""The most FLOPs of a forward pass with which an export's check is over in a moment."""


def can_overlap_export(cluster: Cluster, exporting: Job, job: Job) -> bool:
    """Return whether a run may start on this machine beside one that has only its export left.

    Both a small export and a run's start keep about one core busy. A large export's check uses all
    cores, and beside training on them, both lose more than the overlap saves: their threads spin
    while they wait. An export on an accelerator still holds that device's memory, and a benchmark
    must have the machine to itself.
    """
    if not (isinstance(exporting, RunJob) and isinstance(job, RunJob)) or job.run.benchmark:
        return False
    if cluster.max_runs or not cluster.is_this_machine or job.action != "train":
        return False
    if exporting.action == "train" and exporting.id in job.shorter_runs:
        return False  # The longer run continues the shorter run only once that is done.
    if not _is_on_cpu(cluster, exporting):
        return False
    try:
        if _is_on_cpu(cluster, job) and _check_flops(exporting) > _SHORT_CHECK_FLOPS:
            return False
        needed_gib = _host_memory_gib(cluster, exporting) + _host_memory_gib(cluster, job)
    except PinfoldError:  # An estimate may call the experiment's code, which may have been edited.
        return False
    return needed_gib <= _OVERLAP_MEMORY_SHARE * host_memory() / GIB


def _is_on_cpu(cluster: Cluster, job: RunJob) -> bool:
    return (job.placement.platform or hardware_of(cluster, job.run).platform) == "cpu"


def _check_flops(job: RunJob) -> float:
    """Return the FLOPs of a forward pass over one row, which is a third of training on it."""
    return job.run.flops_per_token * job.run.train.seq_len / 3


def _host_memory_gib(cluster: Cluster, job: RunJob) -> float:
    if job.action == "export":
        return export_node_gib(job.run)
    hardware = hardware_of(cluster, job.run)
    training_gib = fit(job.run, hardware).memory_gib if hardware.platform == "cpu" else 0
    process_gib = host_needs(job.run, cluster, hardware, job.store).host_memory_gib
    return cluster.node_count * process_gib + (hardware.devices or 1) * training_gib

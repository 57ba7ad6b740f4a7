"""Where a run goes, and the part of that which enters its id."""

from pinfold.backends.profiles import placement_for
from pinfold.nodes.train.spec.job import RunJob
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import hardware_of
from pinfold.preflight.hosts import export_node_gib
from pinfold.spec.cluster import Cluster
from pinfold.spec.job import Placement
from pinfold.store.runs import Store


def deciding_placement(run: Run, cluster: Cluster) -> str | None:
    """Describe what decides a run's random draws and batch statistics, if it has any."""
    if not run.depends_on_placement:
        return None
    hardware = hardware_of(cluster, run)
    rows = f"microbatch {fit(run, hardware).microbatch}"
    if run.engine_name == "torch":
        # Each microbatch is seeded by its place in the run, whichever device takes it.
        compiled = "compiled" if run.execution.compile else "not compiled"
        # Dropout within a split layer draws for this rank's part alone.
        split = f", tensor {parts}" if (parts := run.execution.mesh.tensor) > 1 else ""
        return f"{rows}, {compiled}, {hardware.platform}{split}"
    # JAX draws the same on every platform, and splits its keys among the devices' microbatches.
    devices = max(1, (hardware.devices or 1) // run.execution.mesh.tensor)
    return f"{rows}, {devices} device(s)" + (", reduce_once" if run.execution.reduce_once else "")


def sized_for(cluster: Cluster, run: Run) -> Cluster:
    """Return the profile with just the GPUs that a run asks for, in as few hosts as hold them."""
    device, wanted = cluster.device, run.execution.devices
    if not (wanted and device) or device.nodes:
        return cluster
    return cluster.resized(-(-wanted // device.per_node), min(wanted, device.per_node))


def cluster_of(cluster: Cluster, job: RunJob) -> Cluster:
    """Return the profile, cut down to what a job was planned for."""
    if job.action == "export" and job.run.is_exported_on_cpu:
        return cluster.for_export(export_node_gib(job.run))
    return cluster.resized(job.placement.nodes, job.placement.devices_per_node)


def run_placement(cluster: Cluster, run: Run, store: Store) -> Placement:
    hardware = hardware_of(cluster, run)
    placement = placement_for(cluster, run, store, hardware.platform)
    if not run.traits.has_process_per_device:
        return placement
    processes = (hardware.devices or 1) // cluster.node_count
    return placement.replace(processes=processes, platform=hardware.platform)

"""The placement that enters a run's id, where it changes the result by more than rounding."""

from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import hardware_of
from pinfold.spec.cluster import Cluster


def deciding_placement(run: Run, cluster: Cluster) -> str | None:
    """Describe what decides a run's random draws and batch statistics, if it has any."""
    if not run.depends_on_placement:
        return None
    hardware = hardware_of(cluster, run)
    rows = f"microbatch {fit(run, hardware).microbatch}"
    if run.engine_name == "torch":
        # Each microbatch is seeded by its place in the run, whichever device takes it.
        compiled = "compiled" if run.execution.compile else "not compiled"
        return f"{rows}, {compiled}, {hardware.platform}"
    # JAX draws the same on every platform, and splits its keys among the devices' microbatches.
    devices = max(1, (hardware.devices or 1) // run.execution.mesh.tensor)
    return f"{rows}, {devices} device(s)" + (", reduce_once" if run.execution.reduce_once else "")

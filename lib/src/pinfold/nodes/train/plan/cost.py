"""What `plan` says of a run's memory, time and kernels."""

import dataclasses
import logging
from typing import cast

from pinfold.analysis.ladders import describe_rung
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import cluster_for
from pinfold.nodes.train.plan.refusals import doubts_about, obstacles
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight import checks
from pinfold.preflight.exact import compiled_memory
from pinfold.preflight.fitting import ASSUMED_MFU, fit
from pinfold.preflight.forecast import Cost, Forecast
from pinfold.preflight.hardware import hardware_of
from pinfold.preflight.hosts import host_needs
from pinfold.preflight.kernels import attention_kernel, loss_kernel

_log = logging.getLogger(__name__)


def unknown_cost() -> Forecast:
    """Return the cost of a run whose model has yet to be made, with None for every figure."""
    return cast(Forecast, dict.fromkeys(Cost.__annotations__))


def cost_of(context: LaunchContext, run: Run, tokens: int | None, exact: bool) -> Forecast:
    """Return a run's cost. `tokens` is None while its length is unknown, and `exact` asks XLA."""
    cluster = cluster_for(context, run)
    hardware = hardware_of(cluster, run)
    mfu = cluster.mfu or ASSUMED_MFU[hardware.platform]
    fitted = fit(run, hardware)
    packages = checks.packages_on(cluster, hardware.platform, context.lock)
    hours = None if tokens is None else fitted.hours(mfu, tokens)
    needs = host_needs(run, cluster, hardware, str(context.store.location))
    cost: Forecast = {
        "memory_gib": round(fitted.memory_gib, 4),
        "memory": {part: round(size, 4) for part, size in fitted.memory.items()},
        "host_memory_gib": needs.host_memory_gib,
        "disk_gib": needs.disk_gib,
        "store_gib": needs.store_gib,
        "loss_kernel": loss_kernel(run, hardware.platform),
        "fits": not (doubts_about(context, fitted) or fitted.layout_problem),
        "microbatch": fitted.microbatch,
        "attention": attention_kernel(run, hardware.platform, packages)
        if run.traits.has_attention_kernels
        else None,
        "nodes": cluster.node_count,
        "hardware": dataclasses.asdict(hardware),
        "mfu": mfu,
        "hours": hours,
        "gpu_hours": hours and hours * (hardware.devices or 0) * (hardware.platform != "cpu"),
        "problems": obstacles(context, fitted),
    }
    if run.rung and tokens is not None:
        wanted = None if cluster.device else run.execution.devices
        cost = {**cost, **describe_rung(run, wanted or hardware.devices or 1, fitted.microbatch)}
    if exact and not fitted.layout_problem:
        # The learning rate is not compiled into the step, so a sweep over it compiles only once.
        step = str(fitted.run.override({"name": "step", "optimizer.lr": 1.0}))
        compiled = context.compiled
        if step not in compiled:
            _log.info("Compiling the step of %s", run.label)
            compiled[step] = compiled_memory(
                fitted, cluster.is_this_machine, context.project.folder
            )
        cost["exact"] = compiled[step]
    return cost

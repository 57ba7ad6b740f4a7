"""The jobs of a run: training it, and exporting its checkpoints."""

import json
import logging
from typing import Any

from pinfold.engines.registry import ENGINES
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import cluster_for
from pinfold.graph.scheduling.jobs import job_fields, preloadable
from pinfold.nodes.train.plan.placement import run_placement
from pinfold.nodes.train.plan.planning import shorter_runs
from pinfold.nodes.train.plan.plans import RunPlan
from pinfold.nodes.train.spec.execution import Execution
from pinfold.nodes.train.spec.job import RunJob
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import hardware_of
from pinfold.store.damage import export_faults
from pinfold.store.location import Location
from pinfold.store.outputs import StoredPath

_log = logging.getLogger(__name__)


def run_job(context: LaunchContext, plan: RunPlan, dry: bool = False, **details: Any) -> RunJob:
    """Return a job for a run. `details` are further fields of `RunJob`."""
    cluster, is_export = cluster_for(context, plan.run), details.get("action") == "export"
    run = fit(plan.run, hardware_of(cluster, plan.run)).run
    placement = run_placement(cluster, plan.run, context.store)
    closure = plan.folder.record()["closure"] if is_export else None
    modules = preloadable([ENGINES[run.engine_name], run.trainer])
    if modules and run.adapter and run.engine_name == "torch":
        modules.append("peft")
    job = RunJob(
        run=run,
        engine=ENGINES[run.engine_name],
        shorter_runs=tuple(shorter_runs(plan)),
        needed_steps=plan.needed_steps,
        framework_modules=tuple(modules),
        **job_fields(context, plan, dry, placement, closure),
        **details,
    )
    return on_one_cpu(job) if is_export and run.is_exported_on_cpu else job


def export_after(job: RunJob) -> RunJob:
    """Return the export job that follows a training job which does not export by itself."""
    return on_one_cpu(job.replace(action="export", step=None, stop_at=None))


def on_one_cpu(job: RunJob) -> RunJob:
    environment = (job.placement.environment or {}) | {"CUDA_VISIBLE_DEVICES": ""}
    sizes = {"nodes": 1, "processes": 1, "devices_per_node": None}
    placement = job.placement.replace(platform="cpu", environment=environment, **sizes)
    return job.replace(placement=placement, run=job.run.replace(execution=Execution()))


def lacking_exports(plan: RunPlan) -> list[int]:
    """Return the steps whose exports are damaged, deleted or unfinished, and can be made again."""
    record = plan.folder.status().record
    if not (record and record["state"] == "done" and plan.run.is_exported):
        return []
    last, kept = plan.run.train.total_steps, plan.folder.checkpoints.steps()
    steps = [] if "hf" in record["exports"] else [last]
    for name, export in record["exports"].items():
        is_wanted = name == "hf" or (plan.folder.location / name).exists()
        can_mend = name == "hf" or export["step"] in kept
        if is_wanted and (faults := export_faults(plan.folder, record, name)):
            fix = "It is made again." if can_mend else "Its checkpoint is gone: delete it."
            _log.warning("warning: %s %s", faults[0], fix)
            steps += [export["step"]] if can_mend else []
        elif is_wanted and can_mend and _has_lost_its_base(plan, name):
            _log.info("The base of %s's adapter has moved. It is exported again.", plan.run.label)
            steps.append(export["step"])
    return steps


def _has_lost_its_base(plan: RunPlan, export: str) -> bool:
    """Return whether an exported adapter's base has moved, since PEFT finds it by its full path."""
    config = plan.folder.location / export / "adapter" / "adapter_config.json"
    if not plan.run.adapter or not config.exists():
        return False
    base = json.loads(config.read())["base_model_name_or_path"]
    return bool(StoredPath.parse(base)) and not Location.parse(base).exists()

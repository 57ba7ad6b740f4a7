"""From a planned node to the job that a worker gets."""

import json
import os
from typing import Any

from pinfold.backends import backend_for
from pinfold.backends.profiles import placement_for, secrets_for
from pinfold.graph.planning.plans import ArtifactPlan, TokensPlan, Workable, record_header
from pinfold.graph.site import Site
from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.map.plan import shard_job
from pinfold.nodes.map.spec import Map
from pinfold.nodes.train.plan.planning import shorter_runs
from pinfold.nodes.train.spec.execution import Execution
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives import objective_of
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import hardware_of
from pinfold.project.audit.secrets import refuse_keys
from pinfold.project.ids.closure import store_code, store_inputs
from pinfold.spec.components import ENGINES, is_built_in, module_of
from pinfold.spec.job import ArtifactJob, Job, RunJob
from pinfold.spec.secrets import refuse_secrets, secret_values
from pinfold.store.documents import Document


def make_job(site: Site, plan: Workable, dry: bool = False, **details: Any) -> Job:
    """Puts the node's closure into the store, unless it is `dry`."""
    node = plan.node
    cluster = site.cluster_for(node)
    names = secrets_for(cluster, node, site.store)
    secrets = secret_values(names)
    header = record_header(plan, site.project.name) | {"scale": site.scale}
    placement = placement_for(cluster, node, site.store)
    if details.get("action") == "export":
        header["closure"] = plan.folder.record()["closure"]
    else:
        refuse_secrets(json.dumps(header).encode(), f"A setting of {node.label}", secrets)
        refuse_keys(json.dumps([header["spec"], header["inputs"]]), f"A setting of {node.label}")
        header["closure"] = _closure(site, plan, dry, secrets)
    if cluster.has_queue:
        sent = json.dumps([placement.to_dict(), cluster.to_dict()]).encode()
        refuse_secrets(sent, "The profile, or a forwarded variable,", secrets)
    shared: dict[str, Any] = {
        "id": plan.id,
        "header": header,
        "store": str(site.store.location),
        "placement": placement,
        "secrets": names,
        "experiment_files": sorted(os.listdir(site.project.folder)) if node.declarations else (),
        "framework_modules": _framework_modules(node),
        "hidden_packages": plan.imports.hidden_packages if plan.imports else (),
    }
    if isinstance(plan, TokensPlan) or (isinstance(plan, ArtifactPlan) and isinstance(node, Map)):
        return shard_job(site, plan, dry, **shared)
    if isinstance(plan, ArtifactPlan):
        return ArtifactJob(artifact=plan.node, **shared)
    run = fit(plan.run, hardware_of(cluster, plan.run)).run
    shorter = tuple(shorter_runs(plan))
    details["needed_steps"] = plan.needed_steps
    job = RunJob(
        run=run, engine=ENGINES[run.engine_name], shorter_runs=shorter, **shared, **details
    )
    return on_one_cpu(job) if job.action == "export" and run.is_exported_on_cpu else job


def _framework_modules(node: Run | Artifact) -> list[str]:
    """Return the modules that a fork server may import ahead. An experiment's own are not such."""
    if isinstance(node, Run):
        components = [ENGINES[node.engine_name], objective_of(node).trainer]
        if node.adapter and node.engine_name == "torch" and all(map(is_built_in, components)):
            return [*map(module_of, components), "peft"]
    else:
        components = [node.get("engine") or ""] if node.uses_a_model else []
    return list(map(module_of, components)) if all(map(is_built_in, components)) else []


def export_after(job: RunJob) -> RunJob:
    """For a job that leaves its export to another."""
    return on_one_cpu(job.replace(action="export", step=None, stop_at=None))


def on_one_cpu(job: RunJob) -> RunJob:
    environment = (job.placement.environment or {}) | {"CUDA_VISIBLE_DEVICES": ""}
    sizes = {"nodes": 1, "processes": 1, "devices_per_node": None}
    placement = job.placement.replace(platform="cpu", environment=environment, **sizes)
    return job.replace(placement=placement, run=job.run.replace(execution=Execution()))


def describe_submission(site: Site, plan: Workable, job: Job) -> Document:
    cluster = site.cluster_for(plan.node)
    return {"backend": cluster.backend} | backend_for(cluster).describe(job, site.lock, plan.folder)


def _closure(site: Site, plan: Workable, dry: bool, secrets: dict[str, str]) -> Document:
    node, home = plan.run if isinstance(plan, TokensPlan) else plan.node, plan.folder.store
    key = str((dry, str(home.location), list(secrets), plan.inputs, node.locations))
    if key not in site.closures:
        target = None if dry else home
        imports = plan.imports or site.imports.of(node)
        code = store_code(target, site.project, site.modules, imports, secrets)
        site.closures[key] = code | store_inputs(target, node, secrets)
    return site.closures[key]

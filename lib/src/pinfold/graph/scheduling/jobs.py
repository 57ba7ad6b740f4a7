"""What the jobs of all kinds of node have in common."""

import json
import os
from collections.abc import Collection, Mapping
from typing import Any

from pinfold.backends import backend_for
from pinfold.backends.profiles import placement_for, secrets_for
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import cluster_for, job_kind_of
from pinfold.graph.planning.plans import AnyPlan
from pinfold.graph.records import record_header
from pinfold.graph.scheduling.supplies import supply_order
from pinfold.project.audit.secrets import refuse_keys
from pinfold.project.ids.closure import store_code, store_lab_packages
from pinfold.spec.components import is_built_in, module_of
from pinfold.spec.job import Job, Placement
from pinfold.spec.node import Node
from pinfold.spec.secrets import refuse_secrets, secret_values
from pinfold.store.documents import Document
from pinfold.store.records import Closure


def job_fields(
    context: LaunchContext,
    plan: AnyPlan,
    dry: bool,
    placement: Placement | None = None,
    closure: Mapping[str, Any] | None = None,
    inputs_of: Node | None = None,
) -> dict[str, Any]:
    """Return the fields of a `Job`, and put the node's closure into the store unless it is `dry`.

    A follow-up gives the `closure` that is stored already. A preparation gives the node that it
    prepares as `inputs_of`.
    """
    node, cluster = plan.node, cluster_for(context, plan.node)
    secret_names = secrets_for(cluster, node, context.store)
    secrets = secret_values(secret_names)
    header = record_header(plan, context.project.name) | {"scale": context.scale}
    if plan.imports and plan.imports.lab_packages:
        header["lab"] = {
            name: context.lab.wheels[name].origin for name in plan.imports.lab_packages
        }
    placement = placement or placement_for(cluster, node, context.store)
    if closure is None:
        refuse_secrets(json.dumps(header).encode(), f"A setting of {node.label}", secrets)
        refuse_keys(json.dumps([header["spec"], header["inputs"]]), f"A setting of {node.label}")
        closure = _store_closure(context, plan, inputs_of or node, dry, secrets)
    if cluster.has_queue:
        sent = json.dumps([placement.to_dict(), cluster.to_dict()]).encode()
        refuse_secrets(sent, "The profile, or a forwarded variable,", secrets)
    return {
        "id": plan.id,
        "header": header | {"closure": closure},
        "store": str(context.store.location),
        "launch": context.launch_id,
        "placement": placement,
        "secrets": secret_names,
        "experiment_files": sorted(os.listdir(context.project.folder)) if node.declarations else (),
        "supplies": supply_order(context, plan, closure),
        "hidden_packages": plan.imports.hidden_packages if plan.imports else (),
        "worker_limits": plan.imports and vars(plan.imports.worker_limits),
    }


def preloadable(components: Collection[str]) -> list[str]:
    """Return the modules for a fork server to preload, or none if any is the experiment's."""
    return list(map(module_of, components)) if all(map(is_built_in, components)) else []


def describe_submission(context: LaunchContext, plan: AnyPlan, job: Job) -> Document:
    cluster = cluster_for(context, plan.node)
    return {"backend": cluster.backend} | backend_for(cluster).describe(
        job, context.lock, plan.folder
    )


def _store_closure(
    context: LaunchContext, plan: AnyPlan, node: Node, dry: bool, secrets: dict[str, str]
) -> Closure:
    store = plan.folder.store
    key = str((dry, str(store.location), list(secrets), plan.inputs, node.locations))
    if key not in context.closures:
        target, experiment_files = (
            None if dry else store,
            plan.imports.experiment if plan.imports else (),
        )
        code = store_code(target, context.project, context.modules, experiment_files, secrets)
        if (lab_key := str((dry, str(store.location), list(secrets)))) not in context.closures:
            context.closures[lab_key] = store_lab_packages(target, context.lab, secrets)
        code |= context.closures[lab_key]
        context.closures[key] = code | job_kind_of(node).store_inputs(target, node, secrets)
    return context.closures[key]

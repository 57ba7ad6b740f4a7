"""From a planned run to the job that a worker gets."""

import json
from typing import Any

from pinfold.cli.selection import Selection
from pinfold.dispatch.plan import Plan, record_header, shorter_runs
from pinfold.dispatch.profiles import placement_for, secrets_for
from pinfold.pins.closure import store_closure
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import hardware_of
from pinfold.spec.job import Job
from pinfold.spec.secrets import refuse_secrets, secret_values


def make_job(selection: Selection, plan: Plan, dry: bool = False, **details: Any) -> Job:
    """Puts the run's closure into the store, unless it is `dry`."""
    cluster, store = selection.cluster_for(plan.run), selection.store
    names = secrets_for(cluster, plan.run, store)
    secrets = secret_values(names)
    header = record_header(plan, selection.project) | {"scale": selection.options.scale}
    placement = placement_for(cluster, plan.run, store)
    if details.get("action") == "export":
        header["closure"] = (plan.folder.read_record() or {}).get("closure")
    else:
        refuse_secrets(json.dumps(header).encode(), f"A setting of {plan.run.label}", secrets)
        # The runs of a sweep have the same files, which are read and stored once.
        key = str((dry, names, plan.inputs, plan.run.locations))
        if key not in selection.closures:
            target = None if dry else store
            selection.closures[key] = store_closure(target, selection.project, plan.run, secrets)
        header["closure"] = selection.closures[key]
    if cluster.backend != "local":
        sent = json.dumps([placement.to_dict(), cluster.to_dict()]).encode()
        refuse_secrets(sent, "The profile, or a forwarded variable,", secrets)
    return Job(
        id=plan.id,
        run=fit(plan.run, hardware_of(cluster, plan.run)).run,
        header=header,
        store=str(store.location),
        placement=placement,
        secrets=names,
        shorter_runs=tuple(shorter_runs(plan)),
        **details,
    )

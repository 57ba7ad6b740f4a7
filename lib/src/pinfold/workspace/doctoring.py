"""The verb `doctor`."""

import json
import tempfile
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.analysis.summary import NodeSummary
from pinfold.backends.profiles import load_cluster
from pinfold.doctor import examination
from pinfold.doctor.models import small_run, write_data
from pinfold.graph.context import LaunchContext
from pinfold.nodes.function.spec import Artifact
from pinfold.project.project import LOCK
from pinfold.spec.errors import PinfoldError
from pinfold.spec.resources import Resources
from pinfold.spec.walking import Json
from pinfold.store.location import Location
from pinfold.workspace import launching
from pinfold.workspace.experiment import Experiment
from pinfold.workspace.result import Result

ALL_NODES = "cluster.training"


@dataclass(frozen=True, kw_only=True, repr=False)
class Examination(Result):
    report: Json
    """The contents of the output file, which are also what `--json` prints."""

    def to_dict(self) -> dict[str, Any]:
        return self.report


def doctor(
    *,
    only: Sequence[str] = (),
    cluster: str = "local",
    store: str | None = None,
    minutes: float = examination.DEFAULT_MINUTES,
    output: str | Path = "doctor.json",
) -> Examination:
    """Run the checks on this machine's or a cluster's accelerators, and write a report."""
    profile, file = load_cluster(cluster, Path.cwd()), Path(output)
    names = examination.chosen(only, minutes, file, [ALL_NODES] if profile.has_queue else [])
    if profile.has_queue:
        report = _on_cluster(Experiment(store=store, cluster=cluster), names, minutes, file)
    else:
        store = store or profile.store
        if Path(LOCK).is_file():
            Experiment(store=store, cluster=cluster).context().install_accelerator()
        report = examination.examine(file, names, store, minutes, None)
    text = examination.as_text(report, file)
    return Examination(report=report, text=text, succeeded=report["passed"])


def _on_cluster(workspace: Experiment, names: list[str], minutes: float, output: Path) -> Json:
    """Submit two jobs: the checks on one host, and a small run on all of the profile's hosts."""
    context = workspace.context()
    context.check_store()
    report: Json = {"format": 1, "checks": []}
    if single_host_checks := [name for name in names if name != ALL_NODES]:
        try:
            report = _on_one_node(context, workspace, single_host_checks, minutes)
            output.write_text(json.dumps(report, indent=1) + "\n")
        except PinfoldError as error:
            failure = {"name": "cluster.node", "state": "failed", "why": str(error)}
            examination.add(report, failure, output)
    if ALL_NODES in names:
        started = time.monotonic()
        try:
            outcome = {"state": "passed"} | _on_all_nodes(context, workspace)
        except PinfoldError as error:
            outcome = {"state": "failed", "why": str(error)}
        seconds = round(time.monotonic() - started, 1)
        examination.add(report, {"name": ALL_NODES, **outcome, "seconds": seconds}, output)
    return report


def _on_one_node(
    context: LaunchContext, workspace: Experiment, names: list[str], minutes: float
) -> Json:
    cluster, device = context.cluster, context.cluster.device
    options = {"names": names, "store": str(context.store.location), "minutes": minutes}
    node = Artifact(
        name="doctor",
        function="pinfold.doctor.examination:on_a_node",
        options=options
        | {"expected": device.platform if device else "cpu", "moment": uuid.uuid4().hex},
        resources=Resources(
            cpus=cluster.cpus, memory_gib=cluster.memory_gib, accelerator=cluster.accelerator
        ),
    )
    ended = _done(launching.run(workspace, node)[node])
    report = dict(json.loads((Location.parse(ended["path"]) / "doctor.json").read()))
    context.store.artifacts.run(ended["id"]).location.remove()
    return report


def _on_all_nodes(context: LaunchContext, workspace: Experiment) -> Json:
    cluster, device = context.cluster, context.cluster.device
    devices = cluster.node_count * (device.per_node if device else 1)
    has_levanter = any(package.name == "marin-levanter" for package in context.lock.packages)
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        framework, platform = (
            "jax" if has_levanter else "torch",
            device.platform if device else "cpu",
        )
        small = small_run(Path(scratch), framework, platform, devices)
        write_data(Path(scratch), small.train.seq_len // 3)
        ended = _done(launching.run(workspace, small.replace(suffix=uuid.uuid4().hex[:8])).runs[0])
    context.store.run(ended["id"]).location.remove()
    error = ended["exports"]["hf"]["logit_error"]["read_back"]
    return {"nodes": cluster.node_count, "devices": devices, "export_error": error}


def _done(node: NodeSummary) -> NodeSummary:
    """Return a node if it is done, or else raise, which leaves it in the store with its logs."""
    if node["state"] != "done":
        raise PinfoldError(
            f"Its job is {node['state']}. {node['message'] or ''} See {node['path']}."
        )
    return node

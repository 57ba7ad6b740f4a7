"""Prove this machine's or a cluster's accelerators, and time them, in under ten minutes.

It checks the devices, the collectives, the store and each kernel; trains, kills, resumes and
exports a small model; and times exp108's width and length. It writes one JSON file, and exits 1 if
a check fails. With --cluster, run it in the experiment whose packages the nodes are to install.

examples:
  pinfold doctor
  pinfold doctor --only 'torch.*' --output h100.json
  pinfold doctor --cluster slurm
"""

import argparse
import json
import tempfile
import time
import uuid
from pathlib import Path

from pinfold.backends.profiles import load_cluster
from pinfold.cli.command import Result
from pinfold.doctor import examination
from pinfold.doctor.examination import Json
from pinfold.doctor.models import small_run, write_data
from pinfold.graph.site import Site
from pinfold.nodes.function.spec import Artifact
from pinfold.project.project import LOCK, Project
from pinfold.spec.errors import PinfoldError
from pinfold.spec.resources import Resources
from pinfold.store.location import Location
from pinfold.workspace.workspace import Workspace

_ALL_NODES = "cluster.training"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    examination.add_arguments(parser)
    parser.add_argument("--cluster", default="local", metavar="NAME", help="a profile, or its file")


def run(options: argparse.Namespace) -> Result:
    cluster, output = load_cluster(options.cluster, Path.cwd()), Path(options.output)
    if cluster.has_queue:
        report = _on_cluster(options, examination.chosen(options, [_ALL_NODES]), output)
    else:
        names, store = examination.chosen(options), options.store or cluster.store
        if Path(LOCK).is_file():
            Site.open(Project.load(Path.cwd()), options.cluster, store, {}).install_accelerator()
        report = examination.examine(output, names, store, options.minutes, None)
    return Result(examination.as_text(report, output), report, int(not report["passed"]))


def _on_cluster(options: argparse.Namespace, names: list[str], output: Path) -> Json:
    """Two jobs: the checks on one node, and a small run on all that the profile has."""
    site = Site.open(Project.load(Path.cwd()), options.cluster, options.store, {})
    site.check_store()
    workspace = Workspace(store=options.store, cluster=options.cluster)
    report: Json = {"format": 1, "checks": []}
    if on_one := [name for name in names if name != _ALL_NODES]:
        try:
            report = _on_one_node(site, workspace, on_one, options.minutes)
            output.write_text(json.dumps(report, indent=1) + "\n")
        except PinfoldError as error:
            failure = {"name": "cluster.node", "state": "failed", "why": str(error)}
            examination.add(report, failure, output)
    if _ALL_NODES in names:
        started = time.monotonic()
        try:
            found = {"state": "passed"} | _on_all_nodes(site, workspace)
        except PinfoldError as error:
            found = {"state": "failed", "why": str(error)}
        seconds = round(time.monotonic() - started, 1)
        examination.add(report, {"name": _ALL_NODES, **found, "seconds": seconds}, output)
    return report


def _on_one_node(site: Site, workspace: Workspace, names: list[str], minutes: float) -> Json:
    cluster, device = site.cluster, site.cluster.device
    given = {"names": names, "store": str(site.store.location), "minutes": minutes}
    node = Artifact(
        name="doctor",
        function="pinfold.doctor.examination:on_a_node",
        options=given
        | {"expected": device.platform if device else "cpu", "moment": uuid.uuid4().hex},
        resources=Resources(
            cpus=cluster.cpus, memory_gib=cluster.memory_gib, accelerator=cluster.accelerator
        ),
    )
    ended = _done(workspace.run(node)[node])
    report = dict(json.loads((Location.parse(ended["path"]) / "doctor.json").read()))
    site.store.artifacts.run(ended["id"]).location.remove()
    return report


def _on_all_nodes(site: Site, workspace: Workspace) -> Json:
    cluster, device = site.cluster, site.cluster.device
    devices = cluster.node_count * (device.per_node if device else 1)
    has_levanter = any(package.name == "marin-levanter" for package in site.lock.packages)
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        framework, platform = (
            "jax" if has_levanter else "torch",
            device.platform if device else "cpu",
        )
        small = small_run(Path(scratch), framework, platform, devices)
        write_data(Path(scratch), small.train.seq_len // 3)
        ended = _done(workspace.run(small.replace(suffix=uuid.uuid4().hex[:8])).runs[0])
    site.store.run(ended["id"]).location.remove()
    error = ended["exports"]["hf"]["logit_error"]["read_back"]
    return {"nodes": cluster.node_count, "devices": devices, "export_error": error}


def _done(node: Json) -> Json:
    """One that is not stays in the store, with its logs."""
    if node["state"] != "done":
        raise PinfoldError(
            f"Its job is {node['state']}. {node['message'] or ''} See {node['path']}."
        )
    return node

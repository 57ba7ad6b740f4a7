"""Describing where each node stands."""

import dataclasses
from collections.abc import Iterable, Mapping

from pinfold.analysis.artifacts import describe_artifact
from pinfold.analysis.runs import describe_run
from pinfold.analysis.summary import NodeSummary
from pinfold.backends.submitting import live_status
from pinfold.graph.kind import kind_of
from pinfold.graph.planning.plans import AnyPlan, Waiting
from pinfold.graph.records import record_header
from pinfold.graph.site import Site
from pinfold.store.documents import Document
from pinfold.store.runs import Status


def describe_all(
    site: Site, plans: Mapping[str, AnyPlan], statuses: Mapping[str, Status]
) -> list[NodeSummary]:
    found: dict[str, NodeSummary] = {}
    for name, plan in plans.items():
        one = found[name] = describe(site, plan, statuses[name])
        preparation = plan.preparation if one["state"] == "planned" else None
        needs = [*one["waits_for"], *([preparation.node.name] if preparation else [])]
        states = {need: found[need]["state"] for need in needs if need in found}
        for need in (n for n in states if states[n] in ("failed", "diverged", "stopped")):
            one["message"] = one["message"] or f"It needs {need}, which has {states[need]}."
    return list(found.values())


def describe(site: Site, plan: AnyPlan, status: Status | None = None) -> NodeSummary:
    status = status or live_status(plan.folder)
    if not isinstance(plan, Waiting):
        return kind_of(plan.node).describe(site, plan, status)
    if plan.problem:
        status = Status("failed", message=plan.problem)
    return kind_of(plan.node).describe(site, plan, status) | {"waits_for": [*plan.waits_for]}


def header_to_show(site: Site, plan: AnyPlan, status: Status) -> Document:
    """Return a node's record, or as much of its start as is known, under today's labels."""
    labels = {"name": plan.node.label, "spec": plan.node.to_dict()}
    if isinstance(plan, Waiting):
        header = record_header(plan.preview, site.project.name) if plan.preview else labels
        return header | {"id": plan.id}
    return {**(status.record or record_header(plan, site.project.name)), **labels}


def other_nodes(
    site: Site, plans: Iterable[AnyPlan]
) -> tuple[list[NodeSummary], list[NodeSummary]]:
    """The experiment's stored runs and artifacts that are not among these."""
    ours = {plan.id for plan in plans}
    runs: list[NodeSummary] = []
    artifacts: list[NodeSummary] = []
    for folder in (one for one in site.store.folders() if one.location.name not in ours):
        found, name = live_status(folder), folder.location.name
        header = found.record or {"id": name, "name": (found.job or {}).get("run") or name}
        if header.get("experiment", site.project.name) != site.project.name:
            continue
        if folder.store == site.store:
            runs.append(describe_run(header, folder, found))
        else:
            artifacts.append(describe_artifact(header, folder, found))
    return sorted(runs, key=lambda one: one["name"]), sorted(artifacts, key=lambda one: one["name"])


def status_after(plan: AnyPlan, failure: str | None) -> Status:
    status = live_status(plan.folder)
    if not failure:
        return status
    more = f" (`launch.py logs --only {plan.id}` has more.)" if plan.folder.logs.names() else ""
    return dataclasses.replace(status, state="failed", message=failure + more)

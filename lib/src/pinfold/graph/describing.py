"""Describing where each node stands."""

import dataclasses
import operator
from collections.abc import Iterable, Mapping

from pinfold.analysis.artifacts import describe_artifact
from pinfold.analysis.runs import describe_run
from pinfold.analysis.summary import NodeSummary
from pinfold.backends.submitting import live_status
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import kind_of
from pinfold.graph.planning.plans import AnyPlan, Waiting
from pinfold.graph.records import record_header
from pinfold.store.records import PartialHeader
from pinfold.store.runs import Status


def describe_all(
    context: LaunchContext, plans: Mapping[str, AnyPlan], statuses: Mapping[str, Status]
) -> list[NodeSummary]:
    summaries: dict[str, NodeSummary] = {}
    for name, plan in plans.items():
        summary = summaries[name] = describe(context, plan, statuses[name])
        preparation = plan.preparation if summary["state"] == "planned" else None
        needs = [*summary["waits_for"], *([preparation.node.name] if preparation else [])]
        states = {need: summaries[need]["state"] for need in needs if need in summaries}
        for need, state in states.items():
            if state in ("failed", "diverged", "stopped"):
                summary["message"] = summary["message"] or f"It needs {need}, which has {state}."
        if plan.node.grows and summary["state"] == "planned":  # It stands as its round does.
            in_round = (s for s in ("running", "failed", "stopped") if s in states.values())
            summary["state"] = next(in_round, "planned")
            if summary["state"] == "running":
                summary["message"] = f"It waits for {len(needs)} of its nodes to end."
    return list(summaries.values())


def describe(context: LaunchContext, plan: AnyPlan, status: Status | None = None) -> NodeSummary:
    status = status or live_status(plan.folder)
    if not isinstance(plan, Waiting):
        return kind_of(plan.node).describe(context, plan, status)
    if plan.problem:
        status = Status("failed", message=plan.problem)
    return kind_of(plan.node).describe(context, plan, status) | {"waits_for": [*plan.waits_for]}


def header_to_show(context: LaunchContext, plan: AnyPlan, status: Status) -> PartialHeader:
    """Return a node's record, or as much of its header as is known, with its current labels."""
    labels = PartialHeader(id=plan.id, name=plan.node.label, spec=plan.node.to_dict())
    if isinstance(plan, Waiting):
        if not plan.preview:
            return labels
        return record_header(plan.preview, context.project.name) | {"id": plan.id}
    header = status.record or record_header(plan, context.project.name)
    return header | {"name": labels["name"], "spec": labels["spec"]}


def other_nodes(
    context: LaunchContext, plans: Iterable[AnyPlan]
) -> tuple[list[NodeSummary], list[NodeSummary]]:
    """Return the experiment's stored runs and artifacts that are not among these plans."""
    planned_ids = {plan.id for plan in plans}
    runs: list[NodeSummary] = []
    artifacts: list[NodeSummary] = []
    for folder in context.store.folders():
        if folder.location.name in planned_ids:
            continue
        status, name = live_status(folder), folder.location.name
        header = status.record or {"id": name, "name": (status.job or {}).get("run") or name}
        if header.get("experiment", context.project.name) != context.project.name:
            continue
        if folder.store == context.store:
            runs.append(describe_run(header, folder, status))
        else:
            artifacts.append(describe_artifact(header, folder, status))
    by_name = operator.itemgetter("name")
    return sorted(runs, key=by_name), sorted(artifacts, key=by_name)


def status_after(plan: AnyPlan, failure: str | None) -> Status:
    status = live_status(plan.folder)
    if not failure:
        return status
    more = f" (`launch.py logs --only {plan.id}` has more.)" if plan.folder.logs.names() else ""
    return dataclasses.replace(status, state="failed", message=failure + more)

"""The verbs that work on nodes from the outside: `status`, `wait`, `logs` and `stop`."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from pinfold.analysis.artifacts import artifacts_table
from pinfold.analysis.runs import results_table
from pinfold.analysis.summary import NodeSummary, with_fields
from pinfold.backends.submitting import waiter
from pinfold.graph.describing import other_nodes
from pinfold.graph.planning.plans import AnyPlan, Waiting, workable_among
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.scheduling.logs import (
    ASK_SCHEDULER_SECONDS,
    FOLLOW_SECONDS,
    job_output,
    log_pieces,
)
from pinfold.graph.scheduling.stopping import is_under_way, stop_nodes
from pinfold.spec.errors import InputError, brief
from pinfold.spec.node import Node
from pinfold.workspace.experiment import Experiment
from pinfold.workspace.results import Results, ranked_by, results_of, with_scores
from pinfold.workspace.selection import Picked, Wanted


class Watched(Protocol):
    """An experiment whose nodes can be watched, whichever harness it pins."""

    def picking(self, nodes: Wanted, verb: str) -> contextlib.AbstractContextManager[Picked]: ...


@dataclass(frozen=True, kw_only=True, repr=False)
class StatusResults(Results):
    other_runs: list[NodeSummary]
    """The experiment's stored runs that have other settings, or an earlier pin."""
    other_artifacts: list[NodeSummary]


def status(
    workspace: Watched, nodes: Wanted, *, rank_by: tuple[str, bool] | None = None
) -> StatusResults:
    """Show where each node stands. `rank_by` is a metric, and whether its highest value is best."""
    with workspace.picking(nodes, "status") as picked:
        context, plans = picked.context, picked.everything()
        results = with_scores(picked.results(plans), plans.values(), compares=False)
        if rank_by:
            results = ranked_by(results, context, plans.values(), *rank_by)
        runs, artifacts = (
            ([], []) if picked.selection.only else other_nodes(context, plans.values())
        )
    text = results.text
    if runs:
        text += "\n\nOther runs in this store, which --only ID reaches:\n"
        text += results_table(_quiet(runs), with_origin=True)
    if artifacts:
        text += f"\n\nOther artifacts in this store:\n{artifacts_table(_quiet(artifacts))}"
    results = dataclasses.replace(results, text=text)
    return StatusResults(**vars(results), other_runs=runs, other_artifacts=artifacts)


def wait(workspace: Experiment, nodes: Wanted, timeout: float | None = None) -> Results:
    """Wait until no node runs or waits to start. After `timeout` seconds, raise TimeoutError."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    with workspace.picking(nodes, "wait") as picked:
        context, graph = picked.context, picked.graph()
        is_here = context.store.location.local and not context.cluster.has_queue
        resolver, idle_looks = Resolver(context, graph, "recall"), 0
        # Look twice, since a launcher may be between one node's end and the next one's start.
        while idle_looks < 2:
            plans = resolver.plan_all()
            known = [*plans.values(), *map(resolver.as_waiting, resolver.graph.nodes)]
            known += filter(None, map(workspace.launched.get, resolver.graph.nodes))
            if not any(map(is_under_way, known)):
                idle_looks += 1
                continue
            if time.monotonic() > deadline:
                raise TimeoutError(f"The nodes are still under way after {timeout} s.")
            idle_looks = 0
            time.sleep(FOLLOW_SECONDS if is_here else ASK_SCHEDULER_SECONDS)
        return with_scores(results_of(context, plans), plans.values())


def stop(workspace: Watched, nodes: Wanted) -> Results:
    """Stop the nodes. A run saves a checkpoint first, and a function starts over next time."""
    with workspace.picking(nodes, "stop") as picked:
        plans = picked.everything()
        has_stopped = stop_nodes(picked.context, list(plans.values()))
        if any(plan.node.grows for plan in plans.values()):
            # A round may have begun between reading the plans and asking its search to stop.
            earlier, plans = {plan.id for plan in plans.values()}, picked.everything()
            if added := [plan for plan in plans.values() if plan.id not in earlier]:
                has_stopped &= stop_nodes(picked.context, added)
        return dataclasses.replace(picked.results(plans), succeeded=has_stopped)


def logs(workspace: Watched, node: Node) -> str:
    """Return the log of one node's latest attempt."""
    if not (isinstance(node, Node) and node.has_job):
        raise InputError(f"logs takes one run or one artifact, not {brief(node)}.")
    with workspace.picking(node, "logs") as picked:
        plans = workable_among([picked.everything()[node.label]])
        if not plans or not plans[0].folder.read_record():
            raise InputError(f"{node.label} has no log. Run it first.")
        return "".join(log_pieces(plans[0]))


def read_logs(
    workspace: Watched,
    nodes: Wanted,
    *,
    attempt: int | None = None,
    rank: int = 0,
    follow: bool = False,
    job: bool = False,
    write: Callable[[str], object] | None = None,
) -> Results:
    """Return each node with its `log`, or give the logs to `write` piece by piece as they come.

    `job` takes the scheduler's output instead, which has the install and early failures.
    """
    if job and (attempt or rank or follow):
        raise InputError("--job prints a whole job's output once. Leave out the other options.")
    with workspace.picking(nodes, "logs") as picked:
        plans = {name: plan for name, plan in picked.everything().items() if plan.node.has_job}
        is_waiting = any(waiter(plan.folder) for plan in plans.values())
        if not (follow and is_waiting) and not any(map(_has_logs, plans.values())):
            if is_waiting:
                raise InputError("These runs are waiting to start. Add --follow to wait with them.")
            raise InputError(
                "These runs have no logs yet. Give the options that they were run with."
            )
        summaries = []
        for plan in _each_as_it_starts(picked, plans, follow):
            pieces = [job_output(plan)] if job else log_pieces(plan, attempt, rank, follow)
            if not write:
                log = "".join(pieces)  # Read first: the node may end while it is followed.
                summaries.append(with_fields(picked.describe(plan), {"log": log}))
                continue
            if len(plans) > 1:
                write(f"==> {plan.node.label} <==\n")
            for piece in pieces:
                write(piece)
    return Results(nodes=summaries)


def _quiet(nodes: list[NodeSummary]) -> list[NodeSummary]:
    """Drop old messages, since a past failure matters only when that node is asked about."""
    return [
        node | {"message": None}
        if node["id"] != node["name"] and node["state"] != "running"
        else node
        for node in nodes
    ]


def _has_logs(plan: AnyPlan) -> bool:
    return bool(plan.folder.logs.names() or plan.folder.submissions.count())


def _each_as_it_starts(
    picked: Picked, plans: Mapping[str, AnyPlan], follow: bool
) -> Iterator[AnyPlan]:
    """Yield one plan for each id, and with `follow` wait for each node to start.

    Without `follow`, the nodes whose inputs are not made are left out.
    """
    is_local, seen = picked.context.store.location.local, set()
    for name, plan in plans.items():
        while follow:
            was_waiting = isinstance(plan, Waiting) and waiter(plan.folder)
            plan = picked.everything()[name] if isinstance(plan, Waiting) else plan
            if not (was_waiting or waiter(plan.folder)):
                break
            time.sleep(FOLLOW_SECONDS if is_local else ASK_SCHEDULER_SECONDS)
        yield from (workable for workable in workable_among([plan]) if workable.id not in seen)
        seen.add(plan.id)

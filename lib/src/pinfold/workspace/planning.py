"""The verb `plan`, which says what `run` would do with each node, why, and at what cost."""

import dataclasses
import json
from collections.abc import Mapping

from pinfold.analysis.artifacts import graph_table
from pinfold.analysis.ladders import ladder_plan
from pinfold.analysis.outlook import add_most_cost, most_cost_text
from pinfold.analysis.plots import check_plot_file, plot_schedules
from pinfold.analysis.runs import plan_table
from pinfold.analysis.summary import NodeSummary, with_fields
from pinfold.graph.context import LaunchContext
from pinfold.graph.describing import describe_all
from pinfold.graph.kind import job_kind_of, kind_of
from pinfold.graph.planning.graph import Graph
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import AnyPlan, Waiting
from pinfold.graph.planning.refusals import check_inputs, load_code, raise_problems
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.scheduling.jobs import describe_submission
from pinfold.nodes.train.plan.plans import RunPlan, runs_among
from pinfold.spec.errors import InputError
from pinfold.spec.node import Node
from pinfold.store.documents import Document
from pinfold.store.runs import FINAL_STATES, Status
from pinfold.workspace.experiment import Experiment
from pinfold.workspace.results import Results
from pinfold.workspace.selection import Wanted, may_look


def plan(
    workspace: Experiment,
    nodes: Wanted,
    *,
    show: bool = False,
    exact: bool = False,
    plot: str | None = None,
) -> Results:
    """Say what `run` would make and why, what that would cost, and what it would refuse.

    `show` adds what would be submitted, `exact` adds XLA's own count of a step's memory, and `plot`
    names a file into which the schedules are drawn.
    """
    check_plot_file(plot)
    with workspace.picking(nodes, "plan") as picked:
        context = picked.context
        plans, results = _forecast(context, picked.graph(), exact)
        known, shown = [plan.known for plan in plans.values()], []
        for node_plan, summary in zip(known, results.nodes, strict=True) if show else ():
            if node_plan and node_plan.node.has_job:
                job = job_kind_of(node_plan.node).make_job(context, node_plan, dry=True)
                shown.append(add_submission(summary, describe_submission(context, node_plan, job)))
    if plot:
        if not (runs := runs_among(filter(None, known))):
            raise InputError("--plot needs a run whose length is known. Run `prepare` first.")
        plot_schedules(plot, [run_plan.run for run_plan in runs])
    return dataclasses.replace(results, text="\n\n".join([*shown, results.text]))


def add_submission(summary: NodeSummary, submission: Document) -> str:
    """Add what would be submitted to a node's summary, and return it as text."""
    summary.update(with_fields(summary, {"submission": submission}))
    settings = {key: value for key, value in submission.items() if key != "files"}
    parts = {"request": json.dumps(settings, indent=1), **submission["files"]}
    name = summary["name"]
    return "\n\n".join(f"==> {name}: {title} <==\n{text.rstrip()}" for title, text in parts.items())


def _forecast(
    context: LaunchContext, graph: Graph, exact: bool = False
) -> tuple[dict[str, AnyPlan], Results]:
    reads_store = may_look(context, graph)
    resolver = Resolver(context, graph, "recall" if reads_store else "guess", reads_store)
    plans, graph = resolver.plan_all(), resolver.graph
    raise_problems(plans.values())
    load_code(context, graph.nodes.values())
    check_inputs(plans.values(), may_download=False)
    statuses = {
        name: plan.folder.status() if reads_store else Status("planned")
        for name, plan in plans.items()
    }
    described, history = describe_all(context, plans, statuses), History(context)
    for (name, plan), summary in zip(plans.items(), described, strict=True):
        kind, known = kind_of(plan.node), plan.known if plan.node.has_job else None
        is_final = not (isinstance(plan, Waiting) or plan.provisional)
        summary.update(
            {
                "needs": _needs(graph, plans, name),
                "action": _action(kind.verb, plan.node, summary),
                "why": history.explain(plan) if reads_store and known and is_final else [],
                "provisional": not is_final,
                "spec": (known or plan).node.to_dict(),
                "inputs": known.inputs if known else {},
                "network": any(section.network for section in plan.node.declarations.values()),
                "problems": [],
            }
        )
        summary.update(with_fields(summary, kind.forecast(context, plan, exact)))
    add_most_cost(described)
    results = Results(nodes=described)
    return plans, dataclasses.replace(results, text=_text(graph, plans, results))


def _needs(graph: Graph, plans: Mapping[str, AnyPlan], name: str) -> list[str]:
    preparation = plans[name].preparation
    needs = graph.needs(name) if name in graph.nodes else []
    return needs + (
        [preparation.node.name] if preparation and preparation.node.name in plans else []
    )


def _action(verb: str, node: Node, summary: NodeSummary) -> str:
    if summary["waits_for"]:
        return f"{verb}, if its inputs come out new" if node.has_job else verb
    if summary["state"] in FINAL_STATES:
        return "keep it" if node.has_job else f"take {summary.get('winner') or 'it'}"
    if summary["state"] == "running":
        return "wait for it"
    return "resume" if summary.get("step") else verb


def _text(graph: Graph, plans: Mapping[str, AnyPlan], results: Results) -> str:
    parts = []
    if graph.has_edges or results.artifacts:
        notes = [
            f"`run` would refuse: {problem}"
            for summary in results.artifacts
            for problem in summary["problems"]
        ]
        if any(summary["waits_for"] for summary in results.nodes):
            notes.append("* Provisional: inputs count by content, and these have yet to be made.")
        parts += [graph_table(results.nodes), "\n".join(notes)]
    parts.append("\n".join(line for summary in results.nodes for line in summary["why"]))
    parts.append(
        "\n".join(
            f"{summary['name']} has the network open, and what it fetches is not in its id."
            for summary in results.nodes
            if summary["network"]
        )
    )
    sized = filter(None, (plan.sized for plan in plans.values()))
    parts.append("\n".join(note for node in sized for note in kind_of(node).notes(node)))
    parts.append("\n".join(summary["note"] for summary in results.nodes if "note" in summary))
    known = zip((plan.known for plan in plans.values()), results.nodes, strict=True)
    if rungs := [(p.run, node) for p, node in known if isinstance(p, RunPlan) and p.run.rung]:
        parts.append(ladder_plan([run for run, _ in rungs], [dict(node) for _, node in rungs]))
    parts += [plan_table(results.runs)] if results.runs else []
    parts.append(most_cost_text(results.nodes))
    return "\n\n".join(filter(None, parts))

"""`plan`: what a launch would do with each node, why, at what cost, and what it would refuse."""

import dataclasses
import logging
from collections.abc import Mapping

from pinfold.analysis.artifacts import graph_table
from pinfold.analysis.ladders import ladder_plan
from pinfold.analysis.runs import NodeSummary, plan_table
from pinfold.graph.describing import describe_all
from pinfold.graph.kind import kind_of
from pinfold.graph.planning.graph import Graph
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import AnyPlan, Waiting
from pinfold.graph.planning.refusals import check_inputs, load_code, raise_problems
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.site import Site
from pinfold.nodes.train.plan.plans import RunPlan
from pinfold.spec.node import Node, needs_of
from pinfold.store.runs import FINAL_STATES, Status
from pinfold.workspace.results import Results

_log = logging.getLogger(__name__)


def may_look(site: Site, graph: Graph) -> bool:
    """A plan needs no credentials. It uses any that it has where ids depend on what is stored."""
    return bool(site.store.location.local) or (graph.has_edges and site.is_store_in_reach)


def forecast(site: Site, graph: Graph, exact: bool = False) -> tuple[dict[str, AnyPlan], Results]:
    looks = may_look(site, graph)
    plans = Resolver(site, graph, "recall" if looks else "guess", looks).plan_all()
    raise_problems(plans.values())
    load_code(site, graph.nodes.values())
    check_inputs(plans.values(), may_download=False)
    statuses = {
        name: plan.folder.status() if looks else Status("planned") for name, plan in plans.items()
    }
    described, history = describe_all(site, plans, statuses), History(site)
    for (name, plan), summary in zip(plans.items(), described, strict=True):
        kind, known = kind_of(plan.node), plan.known if plan.node.has_job else None
        is_final = not (isinstance(plan, Waiting) or plan.provisional)
        summary |= {
            "needs": _needs(graph, plans, name),
            "action": _action(kind.verb, plan.node, summary),
            "why": history.explain(plan) if looks and known and is_final else [],
            "provisional": not is_final,
            "spec": (known or plan).node.to_dict(),
            "inputs": known.inputs if known else {},
            "network": any(section.network for section in plan.node.declarations.values()),
            "problems": [],
        }
        summary |= kind.forecast(site, plan, exact)
    results = Results(described, "")
    return plans, dataclasses.replace(results, text=_text(graph, plans, results))


def _needs(graph: Graph, plans: Mapping[str, AnyPlan], name: str) -> list[str]:
    preparation = plans[name].preparation
    needs = needs_of(graph.nodes[name]) if name in graph.nodes else []
    return needs + (
        [preparation.node.name] if preparation and preparation.node.name in plans else []
    )


def _action(verb: str, node: Node, summary: NodeSummary) -> str:
    if summary["waits_for"]:
        return f"{verb}, if its inputs come out new" if node.has_job else verb
    if summary["state"] in FINAL_STATES:
        return "keep it" if node.has_job else f"take {summary['winner']}"
    if summary["state"] == "running":
        return "wait for it"
    return "resume" if summary.get("step") else verb


def _text(graph: Graph, plans: Mapping[str, AnyPlan], results: Results) -> str:
    parts = []
    if graph.has_edges or results.artifacts:
        notes = [f"`run` would refuse: {p}" for one in results.artifacts for p in one["problems"]]
        if any(one["waits_for"] for one in results.nodes):
            notes.append("* Provisional: inputs count by content, and these have yet to be made.")
        parts += [graph_table(results.nodes), "\n".join(notes)]
    parts.append("\n".join(line for one in results.nodes for line in one["why"]))
    parts.append(
        "\n".join(
            f"{one['name']} has the network open, and what it fetches is not in its id."
            for one in results.nodes
            if one["network"]
        )
    )
    sized = filter(None, (plan.sized for plan in plans.values()))
    parts.append("\n".join(note for node in sized for note in kind_of(node).notes(node)))
    known = zip((plan.known for plan in plans.values()), results.nodes, strict=True)
    if rungs := [(p.run, one) for p, one in known if isinstance(p, RunPlan) and p.run.rung]:
        parts.append(ladder_plan([run for run, _ in rungs], [one for _, one in rungs]))
    parts += [plan_table(results.runs)] if results.runs else []
    return "\n\n".join(filter(None, parts))

"""`plan`: what a launch would do with each node, why, at what cost, and what it would refuse."""

import dataclasses
import logging
from collections.abc import Mapping

from pinfold.analysis.artifacts import graph_table
from pinfold.analysis.ladders import describe_rung, ladder_plan
from pinfold.analysis.runs import plan_table
from pinfold.graph.planning import refusals
from pinfold.graph.planning.graph import Graph, needs_of
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import (
    AnyPlan,
    ArtifactPlan,
    Choice,
    Plan,
    Waiting,
    Workable,
    tokenizing_of,
)
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.results import Results, describe_all
from pinfold.graph.site import Site
from pinfold.nodes.evaluate.plan.benchmarks import describe_needs
from pinfold.nodes.evaluate.spec import Benchmark
from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight import checks, nodes
from pinfold.preflight.exact import compiled_memory
from pinfold.preflight.fitting import ASSUMED_MFU, fit
from pinfold.preflight.hardware import hardware_of
from pinfold.preflight.kernels import attention_kernel, loss_kernel
from pinfold.spec.errors import InputError
from pinfold.store.documents import Document
from pinfold.store.runs import FINAL_STATES, Status

_UNSIZED = (
    "memory_gib memory host_memory_gib disk_gib store_gib fits microbatch attention loss_kernel "
    "nodes hardware mfu hours gpu_hours"
)
_WORK = {"run": "train", "function": "build", "best": "choose"}
_log = logging.getLogger(__name__)


def may_look(site: Site, graph: Graph) -> bool:
    """A plan needs no credentials. It uses any that it has where ids depend on what is stored."""
    return bool(site.store.location.local) or (graph.has_edges and site.is_store_in_reach)


def forecast(site: Site, graph: Graph, exact: bool = False) -> tuple[dict[str, AnyPlan], Results]:
    looks = may_look(site, graph)
    plans = Resolver(site, graph, "recall" if looks else "guess", looks).plan_all()
    refusals.raise_problems(plans.values())
    refusals.refuse_idle_hooks(site, plans.values())
    refusals.check_models(plans.values())
    runs = [node for node in graph.nodes.values() if isinstance(node, Run)]
    if exact and any(run.traits.compiler != "xla" for run in runs):
        raise InputError("--exact asks XLA, which torch does not use. `benchmark` measures memory.")
    statuses = {n: one.folder.status() if looks else Status("planned") for n, one in plans.items()}
    described, history = describe_all(site, plans, statuses), History(site)
    compiled: dict[str, Document] | None = {} if exact else None
    for (name, plan), one in zip(plans.items(), described, strict=True):
        known = as_far_as_known(plan)
        is_new = looks and isinstance(plan, Plan | ArtifactPlan) and not plan.provisional
        one |= {
            "needs": _needs(graph, plans, name),
            "action": _action(one),
            "why": history.explain(known) if known and is_new else [],
            "provisional": isinstance(plan, Waiting) or bool(known and known.provisional),
            "spec": (known or plan).node.to_dict(),
            "inputs": known.inputs if known else {},
            "network": any(section.network for section in plan.node.declarations.values()),
            "problems": [],
        }
        sized = next(iter(refusals.sized_nodes([plan])), None)
        if isinstance(sized, Artifact):
            one["problems"] = [p for kind in refusals.function_problems(site, sized) for p in kind]
        elif isinstance(sized, Run):
            one |= _cost(site, sized, known.tokens if isinstance(known, Plan) else None, compiled)
        elif isinstance(plan.node, Run):
            one |= dict.fromkeys(_UNSIZED.split())
    results = Results(described, "")
    return plans, dataclasses.replace(results, text=_text(graph, plans, results))


def as_far_as_known(plan: AnyPlan) -> Workable | None:
    if isinstance(plan, Waiting):
        return plan.preview
    return None if isinstance(plan, Choice) else plan


def _needs(graph: Graph, plans: Mapping[str, AnyPlan], name: str) -> list[str]:
    tokens = tokenizing_of(plans[name])
    needs = needs_of(graph.nodes[name]) if name in graph.nodes else []
    return needs + ([tokens.node.name] if tokens and tokens.node.name in plans else [])


def _action(node: Document) -> str:
    work = _WORK[node["kind"]]
    if node["waits_for"]:
        return work if work == "choose" else f"{work}, if its inputs come out new"
    if node["state"] in FINAL_STATES:
        return f"take {node['winner']}" if work == "choose" else "keep it"
    if node["state"] == "running":
        return "wait for it"
    return "resume" if node.get("step") else work


def _cost(
    site: Site, run: Run, tokens: int | None, compiled: dict[str, Document] | None
) -> Document:
    """`tokens` is None while the run's length is unknown. `compiled` keeps XLA's answers."""
    cluster = site.cluster_for(run)
    hardware = hardware_of(cluster, run)
    mfu = cluster.mfu or ASSUMED_MFU[hardware.platform]
    found = fit(run, hardware)
    packages = checks.packages_on(cluster, hardware.platform, site.lock)
    hours = None if tokens is None else found.hours(mfu, tokens)
    cost: Document = {
        "memory_gib": round(found.memory_gib, 4),
        "memory": {part: round(size, 4) for part, size in found.memory.items()},
        **dataclasses.asdict(nodes.needs_of(run, cluster, hardware, str(site.store.location))),
        "loss_kernel": loss_kernel(run, hardware.platform),
        "fits": not (refusals.doubts_about(site, found) or found.layout_problem),
        "microbatch": found.microbatch,
        "attention": attention_kernel(run, hardware.platform, packages)
        if run.traits.has_attention_kernels
        else None,
        "nodes": cluster.node_count,
        "hardware": dataclasses.asdict(hardware),
        "mfu": mfu,
        "hours": hours,
        "gpu_hours": hours and hours * (hardware.devices or 0) * (hardware.platform != "cpu"),
        "problems": refusals.obstacles(site, found),
    }
    if run.rung and tokens is not None:
        wanted = None if cluster.device else run.execution.devices
        cost |= describe_rung(run, wanted or hardware.devices or 1, found.microbatch)
    if compiled is not None and not found.layout_problem:
        # The rate is not compiled into the step, so a sweep over it needs one answer.
        step = str(found.run.override({"name": "step", "optimizer.lr": 1.0}))
        if step not in compiled:
            _log.info("Compiling the step of %s", run.label)
            compiled[step] = compiled_memory(found, cluster.is_this_machine, site.project.folder)
        cost["exact"] = compiled[step]
    return cost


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
    benchmarks = (n for n in refusals.sized_nodes(plans.values()) if isinstance(n, Benchmark))
    parts.append("\n".join(filter(None, map(describe_needs, benchmarks))))
    known = zip(map(as_far_as_known, plans.values()), results.nodes, strict=True)
    if rungs := [(p.run, one) for p, one in known if isinstance(p, Plan) and p.run.rung]:
        parts.append(ladder_plan([run for run, _ in rungs], [one for _, one in rungs]))
    parts += [plan_table(results.runs)] if results.runs else []
    return "\n\n".join(filter(None, parts))

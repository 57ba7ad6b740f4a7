"""How a `Best` is planned. It has no job: planning it picks the winner."""

import dataclasses
from typing import cast

from pinfold.analysis.artifacts import describe_artifact
from pinfold.analysis.summary import NodeSummary
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import NodeKind
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import Plan, Waiting
from pinfold.graph.planning.resolver import Resolver
from pinfold.nodes.select.choosing import (
    Choice,
    choose,
    recipe_of,
)
from pinfold.nodes.select.measuring import check_candidates
from pinfold.nodes.select.spec import Best
from pinfold.spec.node import needs_of, split_reference
from pinfold.store.records import Record
from pinfold.store.runs import Status, is_artifact


class SelectKind(NodeKind[Best]):
    verb = "choose"

    def unmade_needs(self, resolver: Resolver, node: Best) -> list[str]:
        """Return the candidates that have yet to end. One that has diverged has ended too."""
        deciding = {need: _deciding_node(resolver, need) for need in needs_of(node)}
        return [need for need, name in deciding.items() if not resolver.ended_record(name)]

    def plan(self, resolver: Resolver, name: str, node: Best, reusing: History | None) -> Choice:
        deciding = {need: _deciding_node(resolver, need) for need in needs_of(node)}
        candidates = {
            need: (resolver.folders[other], cast(Record, resolver.ended_record(other)))
            for need, other in deciding.items()
        }
        recipes = {need: recipe_of(need, resolver.graph.nodes) for need in deciding}
        choice = choose(node, candidates, recipes)
        diverged = [run for need, run in deciding.items() if run != need]
        return dataclasses.replace(choice, left_out=(*choice.left_out, *diverged))

    def preview(self, resolver: Resolver, name: str, waiting: Waiting[Best]) -> Waiting[Best]:
        if waiting.waits_for:
            check_candidates(resolver, waiting.node, needs_of(waiting.node))
        return waiting

    def describe(self, context: LaunchContext, plan: Plan[Best], status: Status) -> NodeSummary:
        if isinstance(plan, Choice):
            return _describe_choice(plan, status)
        summary = describe_artifact({"name": plan.node.label, "id": plan.id}, plan.folder, status)
        return summary | {"kind": "best", "winner": None, "winner_id": None, "left_out": []}


def _deciding_node(resolver: Resolver, candidate: str) -> str:
    """Return a candidate's name, or that of the diverged run that it would have read.

    An evaluation of a run that has diverged is never made, so the run takes its place.
    """
    node = resolver.graph.nodes.get(candidate)
    run = split_reference(node.references.get("model", ""))[0] if node else ""
    record = resolver.ended_record(run) if run else None
    return run if record and record["state"] == "diverged" else candidate


def _describe_choice(plan: Choice, status: Status) -> NodeSummary:
    is_function = status.record and is_artifact(status.record)
    notes = []
    if len(plan.seeds) > 1:
        notes.append(
            f"Its settings have the best mean {plan.node.metric} over {len(plan.seeds)} seeds, "
            f"{plan.mean:.4f}, and {plan.winner} is the first of those."
        )
    if plan.left_out:
        notes.append(f"It leaves out {', '.join(plan.left_out)}, with no finite result.")
    choice_status = Status("done", status.metrics, " ".join(notes) or None)
    return describe_artifact(
        {"name": plan.node.label, "id": plan.id}, plan.folder, choice_status
    ) | {
        "kind": "best",
        "path": str(plan.folder.output if is_function else plan.folder.location),
        "winner": plan.winner,
        "winner_id": plan.folder.location.name,
        "left_out": list(plan.left_out),
        "seeds": list(plan.seeds),
        "mean": plan.mean,
    }

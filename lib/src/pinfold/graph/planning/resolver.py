"""Planning a graph's nodes in order, each with the output paths of its finished dependencies."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import job_kind_of, kind_of
from pinfold.graph.planning.graph import Graph
from pinfold.graph.planning.growth import Growth
from pinfold.graph.planning.hashing import Effort, InputHasher
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import AnyPlan, Preparation, Reading, Waiting
from pinfold.nodes.registry import class_of_stored
from pinfold.project.ids.differences import flat_settings
from pinfold.spec.errors import InputError, PinfoldError, brief
from pinfold.spec.node import Node, is_reference, split_reference
from pinfold.spec.walking import paths_in
from pinfold.store.records import Record
from pinfold.store.runs import FINAL_STATES, NodeFolder


class Resolver:
    """Plans a graph's nodes in order, and gives their kinds what they need to know of others."""

    def __init__(
        self,
        context: LaunchContext,
        graph: Graph,
        effort: Effort,
        reads_store: bool = True,
        folders: Mapping[str, str] | None = None,
    ) -> None:
        """Start with no plans. Without `reads_store`, every node counts as unmade.

        `folders` maps the names of the nodes that another process has planned to their folders.
        """
        self.context = context
        self.graph = graph.before_growth()
        """The graph, with the nodes that it has grown while this resolver planned it."""
        self.reads_store = reads_store
        self.hasher = InputHasher(context, effort)
        self.folders = {name: NodeFolder.open(url) for name, url in (folders or {}).items()}
        self.plans: dict[str, AnyPlan] = {}
        """The final plans so far, by name."""
        self.previews: dict[str, AnyPlan | None] = {}
        """The plans of waiting nodes, as far as they can be made, by name."""
        self.busy: Collection[str] = ()
        """The ids of the nodes that have a job, and so may yet change."""
        self._effort = effort
        self._growths: dict[str, Growth] = {}
        self._records: dict[str, Record] = {}
        self._derived: dict[str, Node] = {}
        """Maps the name of each derived node to that node with its winner's settings filled in."""

    def plan_all(self, reusing: History | None = None) -> dict[str, AnyPlan]:
        """Plan every node, and list each after its preparation unless it finished without one."""
        plans: dict[str, AnyPlan] = {}

        def visit(name: str) -> None:
            if name in plans or name not in self.graph.nodes:
                return
            for need in self.graph.needs(name):
                visit(need)
            while self.graph.nodes[name].grows:
                asked_before = len(self.graph.grown.get(name, ()))
                self.grow(name)
                if not (asked := list(self.graph.grown.get(name, ()))[asked_before:]):
                    break
                for need in asked:
                    visit(need)
            plan = self.plan(name, reusing)
            if (preparation := plan.preparation) and self._is_worth_listing(preparation, plan):
                plans.setdefault(preparation.node.name, preparation)
            plans[name] = plan

        for name in list(self.graph.nodes):
            visit(name)
        return plans

    def grow(self, name: str) -> None:
        """Let a growing node ask for its next round."""
        if name not in self._growths:
            owners = (
                g for owner, g in self._growths.items() if name in self.graph.grown.get(owner, ())
            )
            depth = max((growth.depth + 1 for growth in owners), default=0)
            self._growths[name] = Growth(self, name, depth)
        self._growths[name].advance()

    def growth_of(self, name: str) -> Growth:
        """Return where a growing node stands, replaying the rounds that another process planned."""
        if name not in self._growths:
            self.grow(name)
        return self._growths[name]

    def has_ended(self, name: str) -> bool:
        """Return whether a node that has been planned has a result, or has diverged."""
        if self.graph.nodes[name].grows:
            return name in self.folders
        return bool(self.ended_record(name))

    def plan(self, name: str, reusing: History | None = None) -> AnyPlan:
        """Plan one node. The nodes that it needs must have been planned."""
        if name in self.plans:
            return self.plans[name]
        if unmade := self.unmade(name):
            return self._waiting(name, unmade)
        try:
            plan = self._final(name, reusing)
        except PinfoldError as error:
            if not self.graph.nodes[name].references:
                raise
            return dataclasses.replace(self._waiting(name, []), problem=str(error))
        if not isinstance(plan, Waiting):  # It may wait for its preparation.
            self.plans[name], self.folders[name] = plan, plan.folder
        return plan

    def forget_hashes(self, effort: Effort | None = None) -> None:
        """Hash files anew from here on, since hours may have passed while a node waited."""
        self._effort = effort or self._effort
        self.hasher = InputHasher(self.context, self._effort)

    def as_waiting(self, name: str) -> Waiting[Any]:
        """Return the placeholder plan by which a launcher knows a node until it is planned."""
        node, key = self.graph.nodes[name], self.graph.keys[name]
        return Waiting(node=node, id=key, folder=self.context.store.home_for(node).run(key))

    def unmade(self, name: str) -> list[str]:
        """Return the names of the nodes that keep a node waiting."""
        node = self.graph.nodes[name]
        return kind_of(node).unmade_needs(self, node)

    def ended_record(self, name: str) -> Record | None:
        """Return the record of a node that has diverged, or has finished with its output intact."""
        if name in self._records or not self.reads_store:
            return self._records.get(name)
        if name not in self.graph.nodes:
            return self._record_of_stored(name)
        folder = self.folders.get(name)
        if not folder or folder.location.name in self.busy:
            return None
        record = folder.status().record
        if not record or not (record["state"] == "diverged" or _is_intact(folder, record)):
            return None
        self._records[name] = record
        return record

    def with_inputs[N: Node](self, name: str, node: N) -> N:
        """Return a node with the path of a finished output in place of each reference."""
        paths = {}
        settings = paths_in(type(node), node.to_dict())
        for setting, path in node.references.items():
            other, part = split_reference(path)
            use, is_source = settings[setting].use, node.is_source_path(setting)
            folder, record = self.folders[other], self._records[other]
            reading = Reading(name, setting, use, is_source, other, folder, record, part)
            paths[setting] = job_kind_of(class_of_stored(record)).output_path(self, reading)
        return node.with_paths(paths) if paths else node

    def settled(self, name: str) -> Node:
        """Return a node whose needs are made, with its winner's settings if it is derived."""
        node = self.graph.nodes[name]
        if node.derived and name not in self._derived:
            best = split_reference(node.derived.best)[0]
            winner = self.settled(self.winner_behind(best))
            _check_derived(node, self.graph.nodes[self._first_behind(best)], winner)
            changes = {path: node.get(path) for path in node.derived.changed}
            self._derived[name] = winner.override(changes)
        return self._derived.get(name, node)

    def winner_behind(self, name: str) -> str:
        """Follow choices to their winners, and evaluations to the runs that they score."""
        if not (node := self.graph.nodes.get(name)):
            return name
        if not node.has_job:
            passed_on = (self.plans.get(name) or self._final(name)).passes_on
            return self.winner_behind(passed_on[0]) if passed_on else name
        behind = [split_reference(path)[0] for path in node.stands_for if is_reference(path)]
        return self.winner_behind(behind[0]) if behind else name

    def _first_behind(self, name: str) -> str:
        """Return the candidate whose settings a derived node holds until the winner is known."""
        while self.graph.nodes[first := self.graph.names_behind(name)[0]].grows:
            self.growth_of(name := first)
        return first

    def _final(self, name: str, reusing: History | None = None) -> AnyPlan:
        node = self.settled(name)
        return kind_of(node).plan(self, name, node, reusing)

    def _waiting(self, name: str, unmade: list[str]) -> Waiting[Any]:
        waiting = dataclasses.replace(self.as_waiting(name), waits_for=tuple(unmade))
        return kind_of(waiting.node).preview(self, name, waiting)

    def _is_worth_listing(self, preparation: Preparation, plan: AnyPlan) -> bool:
        is_wanted = not self.reads_store or plan.folder.status().state not in FINAL_STATES
        return is_wanted or preparation.folder.status().state == "done"

    def _record_of_stored(self, node_id: str) -> Record:
        """Return the record of another experiment's node, which this experiment cannot make."""
        folder = self.folders[node_id] = self.context.store.find(node_id)
        record = folder.read_record()
        if not record or not _is_intact(folder, record):
            why = "is not finished, or is damaged" if record else "is not there"
            raise InputError(
                f"The node {node_id} {why} in {self.context.store.location}. Launch the experiment "
                "that makes it, with the same --store."
            )
        self._records[node_id] = record
        return record


def _is_intact(folder: NodeFolder, record: Record) -> bool:
    kind = job_kind_of(class_of_stored(record))
    return record["state"] == "done" and kind.is_intact(folder, record)


def _check_derived(node: Node, first: Node, winner: Node) -> None:
    """Refuse a section of a derived node that would put the first candidate's value back."""
    changed = node.derived.changed if node.derived else ()
    values, of_first, of_winner = map(flat_settings, (node, first, winner))
    for path in values:
        sections = [section for section in changed if path.startswith(f"{section}.")]
        if not sections or path in changed:
            continue
        if of_first.get(path) == values[path] and values[path] != of_winner.get(path):
            raise InputError(
                f"{node.label} sets all of {sections[0]}, with {path} = {brief(values[path])} as "
                f"in {first.label}, and the winner has {brief(of_winner.get(path))}. Change "
                f'single settings, by paths such as "{path}".'
            )

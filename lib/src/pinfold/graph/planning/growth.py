"""Growing the graph: a node asks for further nodes, reads their results, and asks again.

Nothing about a growing node is stored. Each process replays its decisions from the records of the
nodes that it asked for, so they cannot depend on which launcher ran those nodes, or when.
"""

import abc
import dataclasses
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, cast

from pinfold.analysis.artifacts import describe_artifact
from pinfold.analysis.summary import NodeSummary, with_fields
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import NodeKind, kind_of
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import Plan, Waiting
from pinfold.graph.planning.refusals import load_code
from pinfold.spec.errors import InputError, PinfoldError, describe_error
from pinfold.spec.growing import Finished, GrowingNode
from pinfold.spec.node import Node, needs_of
from pinfold.store.damage import record_faults
from pinfold.store.documents import digest
from pinfold.store.records import Row, without_timings
from pinfold.store.runs import Status, is_artifact

if TYPE_CHECKING:
    from pinfold.graph.planning.resolver import Resolver

Rounds = Generator[Sequence[Node], list[Finished], None]
"""A generator that yields each round's nodes, and is sent their results in the same order."""
MAX_NESTING = 10


@dataclass
class Progress:
    """What a growing node has found so far. Its rounds fill this in."""

    winner: str | None = None
    """The name of the node that it stands for, once it has ended."""
    final: Row = field(default_factory=dict)
    message: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    """The further keys of the growing node's summary."""
    nodes_left: int = 0
    """The most nodes with jobs that it may still ask for."""


class Growth:
    """Takes one growing node through its rounds, as far as finished nodes allow."""

    def __init__(self, resolver: "Resolver", name: str, depth: int) -> None:
        self.progress = Progress()
        self.depth = depth
        """How many growing nodes this one is nested in."""
        self.has_ended = False
        self.problem: str | None = None
        self.diverged: list[str] = []
        """The nodes that it asked for which have diverged, or which need a run that has."""
        self._resolver, self._name = resolver, name
        node = cast(GrowingNode, resolver.graph.nodes[name])
        self._rounds = cast(GrowingKind[Any], kind_of(node)).rounds(resolver, node, self.progress)
        self._round: list[str] | None = None

    def unended(self) -> list[str]:
        """Return the names of the nodes that it waits for, which are none only at its end."""
        return self._unended() or self._round or []

    def _unended(self) -> list[str]:
        return [name for name in self._round or () if not self._has_ended(name)]

    def advance(self) -> None:
        """Go on until a round has not ended, or has added nodes that have yet to be planned."""
        graph = self._resolver.graph
        try:
            while not (self.has_ended or self.problem or self._unended()):
                results = None if self._round is None else list(map(self._result, self._round))
                asked = self._rounds.send(results)  # type: ignore[arg-type]
                if self.depth >= MAX_NESTING:
                    raise InputError(f"{self._name} is nested in over {MAX_NESTING - 1} loops.")
                added = graph.extend(self._name, asked) if asked else []
                self._round = [node.label for node in asked]
                load_code(self._resolver.context, (graph.nodes[name] for name in added))
                if added:
                    return
        except StopIteration:
            self.has_ended, self._round = True, []
        except PinfoldError as error:
            self.problem, self._round = str(error), []
        except BaseException as error:
            # A generator that has raised would otherwise seem to have ended, when next asked.
            self.problem, self._round = f"{self._name}: {describe_error(error)}", []
            if not isinstance(error, OSError):
                raise

    def _has_ended(self, name: str) -> bool:
        return bool(self._diverged_behind(name)) or self._resolver.has_ended(name)

    def _diverged_behind(self, name: str) -> list[str]:
        """Return the chain from a node down to a diverged run that it needs, or else nothing."""
        resolver = self._resolver
        node, record = resolver.graph.nodes.get(name), resolver.ended_record(name)
        if record or not (node and node.has_job):
            return [name] if record and record["state"] == "diverged" else []
        if name in resolver.folders:  # It has been planned, so all that it needs is done.
            return []
        chains = filter(None, map(self._diverged_behind, needs_of(node)))
        return [name, *chain] if (chain := next(chains, None)) else []

    def _result(self, name: str) -> Finished:
        resolver = self._resolver
        if chain := self._diverged_behind(name):
            self.diverged += chain
            node = resolver.graph.hand_out(name, resolver.graph.nodes[name])
            return Finished(node=node, state="diverged")
        plan = None if resolver.graph.nodes[name].has_job else resolver.plan(name)
        found = plan.growth.progress if isinstance(plan, Grown) else Progress()
        if found.winner is None and isinstance(plan, Grown):
            return Finished(node=plan.node, state="done", final=found.final, details=found.details)
        folder, record = resolver.folders[name], resolver.ended_record(name)
        if not record:
            raise InputError(f"{self._name} cannot read {name}, whose output is damaged.")
        if fault := next(iter(record_faults(folder, record)), None):
            raise InputError(f"{self._name} cannot trust the result of {name}. {fault}")
        while plan and plan.passes_on:
            name = plan.passes_on[0]
            plan = None if resolver.graph.nodes[name].has_job else resolver.plan(name)
        return Finished(
            node=resolver.graph.hand_out(name, resolver.settled(name)),
            state="done",
            final=without_timings(record["final"]),
            path=str(folder.output if is_artifact(record) else folder.location),
            details=found.details,
        )


@dataclass(frozen=True, kw_only=True)
class Grown(Plan[Any]):
    """The plan of a growing node that has ended. Its folder is its winner's, if it has one."""

    growth: Growth
    grown: tuple[str, ...]

    @property
    def passes_on(self) -> tuple[str, ...]:
        return (self.growth.progress.winner,) if self.growth.progress.winner else ()

    @property
    def outcome(self) -> str:
        return f"{self.node.label}: {self.growth.progress.message}"


@dataclass(frozen=True, kw_only=True)
class Growing(Waiting[Any]):
    """The plan of a growing node that waits for its current round, or that cannot go on."""

    growth: Growth
    grown: tuple[str, ...]


class GrowingKind[N: GrowingNode](NodeKind[N]):
    """How a kind of growing node is planned. A subclass only decides the rounds."""

    word: ClassVar[str]
    """The `kind` in such a node's summary."""

    @abc.abstractmethod
    def rounds(self, resolver: "Resolver", node: N, progress: Progress) -> Rounds:
        """Ask for nodes round by round, deciding from their results and from nothing else."""

    def load_code(self, context: LaunchContext, nodes: Sequence[N]) -> None:
        load_code(context, (template for node in nodes for template in node.templates))

    def unmade_needs(self, resolver: "Resolver", node: N) -> list[str]:
        return resolver.growth_of(node.name).unended()

    def plan(self, resolver: "Resolver", name: str, node: N, reusing: History | None) -> Plan[N]:
        growth, graph = resolver.growth_of(name), resolver.graph
        winner, problem = growth.progress.winner, growth.problem
        reader = next((other for other in graph.nodes.values() if name in needs_of(other)), None)
        if reader and not (winner or problem):
            problem = f"{reader.label} reads {name}, which stands for no node and has no output."
        waiting = resolver.as_waiting(name)
        if problem:
            return self.preview(resolver, name, dataclasses.replace(waiting, problem=problem))
        grown = graph.with_all_they_grew([name])[1:]
        ids = [
            resolver.folders[other].location.name for other in grown if other in resolver.folders
        ]
        return Grown(
            node=node,
            id=digest([ids, growth.progress.final, winner and grown.index(winner)])[:16],
            folder=resolver.folders[winner] if winner else waiting.folder,
            growth=growth,
            grown=tuple(grown),
        )

    def preview(self, resolver: "Resolver", name: str, waiting: Waiting[N]) -> Waiting[N]:
        grown = tuple(resolver.graph.with_all_they_grew([name])[1:])
        return Growing(**vars(waiting), growth=resolver.growth_of(name), grown=grown)

    def describe(self, context: LaunchContext, plan: Plan[N], status: Status) -> NodeSummary:
        grower = cast(Grown | Growing, plan)
        progress, has_ended = grower.growth.progress, isinstance(plan, Grown)
        is_artifact_winner = has_ended and status.record and is_artifact(status.record)
        if has_ended:
            final = progress.final or without_timings(status.metrics)
            status = Status("done", final, progress.message)
        summary = describe_artifact({"name": plan.node.label, "id": plan.id}, plan.folder, status)
        has_winner = bool(plan.passes_on)
        path = plan.folder.output if is_artifact_winner else plan.folder.location
        fields = {
            "kind": self.word,
            "path": str(path) if has_winner else "",
            "winner": progress.winner if has_winner else None,
            "winner_id": plan.folder.location.name if has_winner else None,
            "left_out": list(dict.fromkeys(grower.growth.diverged)),
            "grown": list(grower.grown),
            "nodes_left": 0 if has_ended else progress.nodes_left,
        }
        return with_fields(summary, fields | progress.details)


def refuse_overrides(resolver: "Resolver", node: GrowingNode, varied: Sequence[str]) -> None:
    """Refuse `--set` for a setting that a growing node varies, since its nodes would all be one."""
    overrides = resolver.graph.overrides
    for given in overrides.changes if overrides.apply_to_grown else ():
        for path in varied:
            if f"{path}.".startswith(f"{given}."):
                raise InputError(
                    f"{node.name} varies {path}, so --set cannot fix {given}. Change it in "
                    "launch.py, or pick another run with --only."
                )

"""Which of an experiment's nodes a verb works on."""

import abc
import copy
import fnmatch
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from pinfold.analysis.summary import NodeSummary
from pinfold.graph.context import LaunchContext
from pinfold.graph.describing import describe
from pinfold.graph.planning.graph import Graph, Overrides, collect
from pinfold.graph.planning.hashing import absolute
from pinfold.graph.planning.plans import AnyPlan, Waiting
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.records import stored_plan
from pinfold.nodes.train.plan.plans import RunPlan, runs_among
from pinfold.nodes.train.plan.tokenizing import TOKENS_NAME
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.growing import GrowingNode
from pinfold.spec.node import Node
from pinfold.store.runs import RUN_ID
from pinfold.workspace.results import Results, results_of

STARTING_VERBS = ("run", "prepare", "plan", "benchmark", "tune")
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Some of an experiment's nodes, as the launcher's options pick and change them."""

    nodes: Node | Iterable[Node]
    only: Sequence[str] = ()
    """The name patterns or ids that pick nodes."""
    overrides: Mapping[str, object] = field(default_factory=dict)
    """Settings by path, for the runs that `only` names or else for every run."""
    max_size: str | None = None
    """The largest rung of a ladder to take, as a label or a count of parameters."""
    scale: str | None = None
    """The name of the scale, which only labels the records."""
    arguments: Sequence[str] | None = None
    """The command line that made this selection, which only `pinfold history` shows."""


Wanted = Node | Iterable[Node] | Selection


class Picked(abc.ABC):
    """The nodes that one call of a verb works on, with the methods that watching them needs."""

    def __init__(self, context: LaunchContext, selection: Selection, verb: str) -> None:
        self.context, self.selection, self.verb = context, selection, verb

    def everything(self) -> dict[str, AnyPlan]:
        """Return the picked nodes' plans. An id finds any stored node, whatever has changed."""
        patterns = self.selection.only
        if self.verb not in STARTING_VERBS and all(map(RUN_ID.fullmatch, patterns)):
            stored = {
                pattern: stored_plan(self.context.store.find(pattern)) for pattern in patterns
            }
            if stored and all(stored.values()):
                return {name: plan for name, plan in stored.items() if plan}
        return self._plan_picked()

    def describe(self, plan: AnyPlan) -> NodeSummary:
        return describe(self.context, plan)

    def results(self, plans: Mapping[str, AnyPlan]) -> Results:
        return results_of(self.context, plans)

    @abc.abstractmethod
    def _plan_picked(self) -> dict[str, AnyPlan]: ...


class PickedNodes(Picked):
    """Nodes that this harness plans itself."""

    def __init__(self, context: LaunchContext, selection: Selection, verb: str) -> None:
        super().__init__(context, selection, verb)
        self._known, wanted = collect(selection.nodes)
        self._wanted = _up_to(selection.max_size, {name: self._known[name] for name in wanted})
        self._variation: tuple[list[str], Mapping[str, object]] | None = None

    def graph(self) -> Graph:
        """Return the graph of the picked nodes and all of their dependencies."""
        return self.picked()[0]

    def whole_graph(self) -> Graph:
        """Return the experiment's graph, including the nodes that --only leaves out."""
        return self.grown(self.graph().narrowed(self._wanted))

    def grown(self, graph: Graph) -> Graph:
        """Return a graph with the nodes that it has grown so far, going by the store."""
        if not graph.can_grow:
            return graph
        resolver = self._resolver(graph)
        resolver.plan_all()
        return resolver.graph

    def _plan_picked(self) -> dict[str, AnyPlan]:
        graph, names = self.picked()
        resolver = self._resolver(graph)
        plans, grown = resolver.plan_all(), resolver.graph
        is_all = not (self.selection.only or self._variation)
        names = list(grown.nodes) if is_all else grown.with_all_they_grew(names)
        tokens = {
            preparation.node.name
            for preparation in (plans[name].preparation for name in names)
            if preparation
        }
        if self.verb == "stop" and self.selection.only:  # Other runs may need the same tokens.
            tokens = set()
        return {name: plan for name, plan in plans.items() if name in names or name in tokens}

    def plans(self, advice: str = "Launch it first.") -> list[RunPlan]:
        """Return the plans of the picked runs whose inputs have been made."""
        plans = self.everything().values()
        waiting = [p for p in plans if isinstance(p, Waiting) and isinstance(p.node, Run)]
        notes = [
            plan.problem or f"{plan.node.label} waits for {', '.join(plan.waits_for)}."
            for plan in waiting
        ]
        if not (runs := runs_among(plans)):
            why = f"{notes[0]} {advice}" if notes else "These nodes hold none."
            raise InputError(f"`{self.verb}` works on runs. {why}")
        for note in notes:
            _log.info("%s", note)
        return runs

    def varied(self, names: Iterable[str], changes: Mapping[str, object]) -> "PickedNodes":
        """Return a selection of copies of some runs, with further overrides.

        The nodes that those runs depend on stay as they are.
        """
        other = copy.copy(self)
        other._variation = list(names), changes
        return other

    def _resolver(self, graph: Graph) -> Resolver:
        if self.verb not in STARTING_VERBS:
            return Resolver(self.context, graph, "recall")
        reads_store = may_look(self.context, graph)
        return Resolver(self.context, graph, "recall" if reads_store else "guess", reads_store)

    def picked(self) -> tuple[Graph, list[str]]:
        """Return the graph of the picked nodes, and their names.

        --set applies to the runs that --only names, or else to every run.
        """
        patterns, experiment = self.selection.only, self.context.project.name
        # A tokenizing job is known only once its run has been planned.
        by_id = any(RUN_ID.fullmatch(p) or TOKENS_NAME.fullmatch(p) for p in patterns)
        changes = {
            path: absolute(value, Path.cwd())
            if isinstance(value, str) and Run.takes_path_at(path)
            else value
            for path, value in self.selection.overrides.items()
        }
        labels = {key: value for key, value in changes.items() if key == "suffix"}
        nodes = Graph.of(self._known, self._wanted, experiment).nodes
        matches = {p: [n for n in nodes if _matches(nodes[n], labels, p)] for p in patterns}
        named = [name for name in nodes if any(name in names for names in matches.values())]
        runs = {n: node for n, node in nodes.items() if isinstance(node, Run)}
        overrides = Overrides(changes, apply_to_grown=by_id or not runs.keys() & named)
        changed = {n: run for n, run in runs.items() if overrides.apply_to_grown or n in named}
        may_add_runs = any(isinstance(n, GrowingNode) and n.may_add_runs for n in nodes.values())
        _check_changes(changed.values(), changes, may_add_runs)
        known = self._known | {name: run.override(changes) for name, run in changed.items()}
        graph = Graph.of(known, self._wanted, experiment, overrides)
        if patterns or self._variation:
            graph = self.grown(graph)
            grown = {name: node for name, node in graph.nodes.items() if name not in nodes}
            for pattern in patterns:
                matches[pattern] += _grown_matches(grown, labels, pattern, overrides)
            nodes = nodes | grown
            named = [name for name in nodes if any(name in names for names in matches.values())]
        if self._variation:
            originals = [cast(Run, nodes[name]) for name in self._variation[0]]
            copies = _copies(originals, changes, self._variation[1])
            return graph.narrowed(copies, copies), list(copies)
        if patterns and not by_id:
            graph = graph.narrowed(named)
            if changes and overrides.apply_to_grown and self.verb in STARTING_VERBS:
                _check_only_named_change(graph, named)
        if by_id:
            plans = self._resolver(graph).plan_all()
            matches = {
                p: [*matches[p], *(n for n in plans if p in (n, plans[n].id))] for p in patterns
            }
            tokens = [name for names in matches.values() for name in names if name not in nodes]
            if tokens and self.verb in STARTING_VERBS:
                raise InputError(f"{tokens[0]} is started for a run. Pick that run with `prepare`.")
            named = [name for name in nodes if any(name in names for names in matches.values())]
            graph = graph.narrowed(named) if named and not tokens else graph
            named += tokens
        for pattern in patterns:
            if not matches[pattern]:
                choices = list_choices(pattern, dict.fromkeys(node.name for node in nodes.values()))
                raise InputError(f"--only {pattern!r} matches no run. {choices}")
        return graph, named or list(graph.nodes)


def _grown_matches(
    grown: Mapping[str, Node], labels: Mapping[str, object], pattern: str, overrides: Overrides
) -> list[str]:
    names = [name for name, node in grown.items() if _matches(node, labels, pattern)]
    runs = [name for name in names if grown[name].trains]
    if runs and overrides.changes and not overrides.apply_to_grown:
        raise InputError(
            f"--only {pattern!r} picks {runs[0]}, which a search or a loop has added, and --set "
            "cannot change only some of those. Narrow the pattern."
        )
    return names


def _check_only_named_change(graph: Graph, named: Sequence[str]) -> None:
    """Refuse `--set` for a grown run, where it would also change the runs that it starts from."""
    runs = [name for name in graph.nodes if graph.nodes[name].trains]
    picked, others = [n for n in runs if n in named], [n for n in runs if n not in named]
    if picked and others:
        raise InputError(
            f"{picked[0]} was added by a search or a loop, so --set would also change {others[0]}. "
            "Use `derive` in launch.py, or leave out --only."
        )


def _check_changes(runs: Iterable[Run], changes: Mapping[str, object], may_add_runs: bool) -> None:
    listed = list(runs)
    if changes and not (listed or may_add_runs):
        raise InputError(f"{next(iter(changes))} is a setting of runs, and these nodes hold none.")
    objectives = [objective.section for objective in Run.objective_classes()]
    for section in (*objectives, *(f"{name}.lora" for name in objectives), "lora"):
        is_set = any(path.startswith(f"{section}.") for path in changes)
        if is_set and len({run.get(section) is None for run in listed}) > 1:
            raise InputError(
                f"Only some of these runs have {section}, and --set would give it to all. "
                "Pick them with --only."
            )


def _copies(
    runs: Iterable[Run], overrides: Mapping[str, object], further: Mapping[str, object]
) -> dict[str, Node]:
    """Return overridden copies of runs. A new `train.steps` replaces any length given before."""
    replaced = ("train.epochs", "train.tokens") if "train.steps" in further else ()
    kept = {path: value for path, value in overrides.items() if path not in replaced}
    return {f"a copy of {run.label}": run.override(kept | dict(further)) for run in runs}


def _up_to(size: str | None, wanted: Mapping[str, Node]) -> list[str]:
    """Return the names of the wanted nodes, without the rungs that are larger than `size`.

    A label means its rung, whose exact count may be larger: OLMo's 1B has 1.28B.
    """
    if size is None:
        return list(wanted)
    from pinfold.analysis.scaling.rows import count_of

    runs = {name: node for name, node in wanted.items() if isinstance(node, Run)}
    counts = {name: run.non_embedding_parameters for name, run in runs.items()}
    sizes = {name: run.get("rung.size") or "" for name, run in runs.items()}
    labels = ", ".join(dict.fromkeys(filter(None, sizes.values())))
    if not labels:
        raise InputError("--max-size is for a ladder, and these runs are none. Use --only.")
    named = [counts[name] for name in runs if sizes[name].lower() == size.strip().lower()]
    limit = max(named) if named else count_of(size, f"--max-size takes one of {labels}; or it")
    if min(counts.values()) > limit:
        raise InputError(f"No rung is as small as --max-size {size}. Choose from: {labels}.")
    return [name for name in wanted if counts.get(name, 0) <= limit]


def _matches(node: Node, labels: Mapping[str, object], pattern: str) -> bool:
    label = node.override(labels).label if labels and isinstance(node, Run) else node.label
    return fnmatch.fnmatchcase(node.name, pattern) or fnmatch.fnmatchcase(label, pattern)


def may_look(context: LaunchContext, graph: Graph) -> bool:
    """Return whether planning reads the store.

    Planning needs no credentials, but uses any that it has where ids depend on what is stored.
    """
    return bool(context.store.location.local) or (graph.has_edges and context.is_store_in_reach)

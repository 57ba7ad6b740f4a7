"""The nodes that an experiment wants, with all that they need, each after its inputs."""

import collections
import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pinfold.nodes.registry import registered_class
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.growing import GrowingNode
from pinfold.spec.model import Transformer
from pinfold.spec.node import Node, Reference, is_reference, needs_of, split_reference
from pinfold.store.documents import digest
from pinfold.store.runs import RUN_ID

MAX_DEPTH = 200


@dataclass(frozen=True)
class Overrides:
    """The settings that `--set` gives, as they concern the runs that the graph gains later."""

    changes: Mapping[str, object] = field(default_factory=dict)
    apply_to_grown: bool = False
    """Whether grown runs get the changes, which they do unless `--only` names other runs."""


@dataclass(frozen=True)
class Graph:
    experiment: str
    known: dict[str, Node]
    """All of the experiment's nodes by name, even those that `--only` omits."""
    overrides: Overrides
    nodes: dict[str, Node] = field(default_factory=dict)
    """The nodes by name, each after the nodes that it refers to."""
    assumed_shapes: dict[str, Transformer] = field(default_factory=dict)
    """The assumed shape of each run whose model is `pretrained(NODE)`."""
    keys: dict[str, str] = field(default_factory=dict)
    """Each node's provisional id until its inputs are made. It follows from the settings alone."""
    needed_steps: dict[str, list[int]] = field(default_factory=dict)
    """Maps each run to the steps whose checkpoints are read, even by nodes that `--only` omits."""
    grown: dict[str, dict[str, None]] = field(default_factory=dict)
    """Maps each growing node to the nodes that it has asked for so far, in that order."""
    _handed_out: dict[str, Node] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        known: Mapping[str, Node],
        wanted: Iterable[str],
        experiment: str,
        overrides: Overrides | None = None,
    ) -> "Graph":
        graph = cls(experiment, dict(known), overrides or Overrides())
        graph._note_steps_read(known.values())
        for name in wanted:
            graph._add(name, [])
        return graph

    def narrowed(self, wanted: Iterable[str], further: Mapping[str, Node] | None = None) -> "Graph":
        """Return the graph of some of the known nodes, or of `further` nodes beside them."""
        graph = Graph.of(self.known | dict(further or {}), wanted, self.experiment, self.overrides)
        for run, steps in self.needed_steps.items():
            graph._keep(run, steps)
        return graph

    def before_growth(self) -> "Graph":
        """Return a copy that can grow by itself, and whose growing nodes have asked for nothing."""
        tables = ("known", "nodes", "assumed_shapes", "keys", "needed_steps")
        copies: dict[str, Any] = {name: dict(getattr(self, name)) for name in tables}
        return dataclasses.replace(self, grown={}, _handed_out={}, **copies)

    @property
    def has_edges(self) -> bool:
        return any(node.references or node.grows for node in self.nodes.values())

    @property
    def can_grow(self) -> bool:
        return any(node.grows for node in self.nodes.values())

    def needs(self, name: str) -> list[str]:
        """Return the names of the nodes that a node refers to, or has asked for."""
        return [*needs_of(self.nodes[name]), *self.grown.get(name, ())]

    def with_all_they_need(self, names: Iterable[str], apart_from: Container[str] = ()) -> set[str]:
        """Return these names with all their dependencies, not going past those `apart_from`."""
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) in self.nodes and not (name in found or name in apart_from):
                found.add(name)
                waiting += self.needs(name)
        return found

    def with_all_they_grew(self, names: Iterable[str]) -> list[str]:
        """Return these names, and those of the nodes that any of them has grown, at any depth."""
        found = dict.fromkeys(names)
        waiting = collections.deque(found)
        while waiting:
            asked = self.grown.get(waiting.popleft(), ())
            # An evaluation comes with the run that it scores.
            scored = (self.names_behind(name) for name in asked if self.nodes[name].has_job)
            both = dict.fromkeys([*asked, *(run for runs in scored for run in runs)])
            further = [name for name in both if name not in found and name in self.nodes]
            found |= dict.fromkeys(further)
            waiting += further
        return list(found)

    def as_grown[N: Node](self, node: N) -> N:
        """Return a node as it would join the graph, with the settings that `--set` gives it."""
        is_changed = node.trains and self.overrides.changes and self.overrides.apply_to_grown
        return node.override(self.overrides.changes) if is_changed else node

    def extend(self, grower: str, asked: Sequence[Node]) -> list[str]:
        """Add the nodes that a growing node asks for, with their needs. Return the new names."""
        collected, names = collect(asked)
        for name, node in collected.items():
            if name in self.known and not self._is_known_as(name, node):
                raise InputError(
                    f"{grower} asks for a node named {name}, and another node has that name. Give "
                    "each its own name."
                )
        new = {
            # A known node that differs has already been given the overrides.
            name: self.as_grown(node) if self.known.get(name, node) == node else self.known[name]
            for name, node in collected.items()
            if name not in self.nodes
        }
        self.known.update(new)
        self._note_steps_read(new.values())
        count_before = len(self.nodes)
        for name in names:
            self._add(name, [grower])
        asked_before = self.grown.setdefault(grower, {})
        if grower in self.with_all_they_need(names, apart_from=asked_before):
            raise InputError(f"{grower} asks for a node that needs {grower}. Take that input away.")
        asked_before |= dict.fromkeys(names)
        # Any of them may win, so each keeps the checkpoints that are read of the winner.
        for run in (run for name in names for run in self.names_behind(name)):
            self._keep(run, self.needed_steps.get(grower, ()))
        return list(self.nodes)[count_before:]

    def hand_out(self, name: str, settled: Node) -> Node:
        """Return a node's final settings in a form that a growing node may refer to, or copy."""
        node = settled.replace(derived=None) if settled.derived else settled
        if node.label != name:  # `--suffix` has changed the label, by which references go.
            node = node.override({"suffix": name.removeprefix(node.name)[1:] or None})
        self._handed_out[name] = node
        return node

    def names_behind(self, name: str) -> list[str]:
        """Return the names of the nodes whose model or settings a node may stand for.

        A growing node stands for itself while its candidates are unknown.
        """
        if not (node := self.known.get(name)):
            return []
        if node.grows:
            candidates = list(self.grown.get(name, ())) if node.stands_for else []
        else:
            candidates = [
                split_reference(path)[0] for path in node.stands_for if is_reference(path)
            ]
        if not candidates and (node.grows or not node.stands_for):
            return [name]
        return [behind for candidate in candidates for behind in self.names_behind(candidate)]

    def steps_read_by(self, node: Node) -> dict[str, int]:
        """Map each run whose checkpoint a node may read to the step of that checkpoint."""
        setting, step = node.checkpoint_read or ("", 0)
        if setting not in node.references:
            return {}
        return dict.fromkeys(self.names_behind(split_reference(node.references[setting])[0]), step)

    def _is_known_as(self, name: str, node: Node) -> bool:
        known, changes = self.known[name], self.overrides.changes
        is_same = node in (known, self._handed_out.get(name))
        return is_same or bool(changes and node.trains and known == node.override(changes))

    def _note_steps_read(self, readers: Iterable[Node]) -> None:
        """Note the checkpoints that these nodes read, and those that their templates will read."""
        for reader in _with_templates(readers):
            setting, step = reader.checkpoint_read or ("", 0)
            if path := reader.references.get(setting):
                for run in (*self.steps_read_by(reader), *_names_along(path)):
                    self._keep(run, [step])

    def _keep(self, run: str, steps: Sequence[int]) -> None:
        if steps:
            self.needed_steps[run] = sorted({*self.needed_steps.get(run, ()), *steps})

    def _add(self, name: str, route: Sequence[str]) -> None:
        if name in route:
            cycle = " needs ".join([*route[route.index(name) :], name])
            raise InputError(f"These nodes form a cycle: {cycle}. Take one input away.")
        if len(route) >= MAX_DEPTH:
            raise InputError(f"{route[0]} ends a chain of more than {MAX_DEPTH} nodes.")
        if name in self.nodes:
            return
        node = self.known[name]
        _check_references(name, node, self.known)
        needs = [need for need in needs_of(node) if need in self.known]
        for need in needs:
            self._add(need, [*route, name])
        self.nodes[name] = node
        need_keys = [self.keys[need] for need in needs]
        self.keys[name] = digest([self.experiment, node.to_dict(), need_keys])[:16]
        if node.assumed_shape:
            self.assumed_shapes[name] = node.assumed_shape


def collect(returned: Any) -> tuple[dict[str, Node], list[str]]:
    """Return the experiment's nodes and their dependencies by name, and the names it returned."""
    is_many = isinstance(returned, Iterable) and not isinstance(returned, str)
    wanted: list[Any] = list(returned) if is_many else [returned]
    wanted = [item.node if isinstance(item, Reference) else item for item in wanted]
    if not wanted or not all(isinstance(item, Node) and registered_class(item) for item in wanted):
        raise InputError(
            f"The experiment must return a list of Run or Artifact, not {brief(returned)}."
        )
    for name, count in collections.Counter(node.label for node in wanted).items():
        if count > 1:
            raise InputError(f"{count} runs are named {name}. Give each its own name.")
    known: dict[str, Node] = {}
    seen, waiting = set(), collections.deque(wanted)
    while waiting:
        if id(original := waiting.popleft()) in seen:
            continue
        seen.add(id(original))
        node_class = registered_class(original) or type(original)
        node = original if type(original) is node_class else original.as_plain(node_class)
        if known.setdefault(node.label, node) != node:
            raise InputError(f"Two different nodes are named {node.label}. Give each its own name.")
        waiting += (path.node for path in node.references.values() if isinstance(path, Reference))
    return known, [node.label for node in wanted]


def _with_templates(nodes: Iterable[Node]) -> list[Node]:
    """Return the nodes, with the templates of those that grow and all that the templates read."""
    found = {id(node): node for node in nodes}
    waiting = [
        t for node in found.values() if isinstance(node, GrowingNode) for t in node.templates
    ]
    while waiting:
        if id(node := waiting.pop()) not in found:
            found[id(node)] = node
            waiting += node.templates if isinstance(node, GrowingNode) else ()
            waiting += (p.node for p in node.references.values() if isinstance(p, Reference))
    return list(found.values())


def _names_along(path: str) -> list[str]:
    """Return the names of the node at a path, and of all that it may stand for until one grows."""
    if not isinstance(path, Reference):
        return []
    further = () if path.node.grows else path.node.stands_for
    return [path.node.label, *(name for other in further for name in _names_along(other))]


def _check_references(name: str, node: Node, known: Mapping[str, Node]) -> None:
    for setting, path in node.references.items():
        other, part = split_reference(path)
        if other not in known and not RUN_ID.fullmatch(other):
            raise InputError(
                f"{name}: {setting} names {brief(other)}, which is no node of this experiment and "
                f"no id. {list_choices(other, known)}"
            )
        if setting in node.declared_inputs and ("*" in part or "?" in part):
            raise InputError(f"{name}: {setting} is a pattern. An input is one file or one folder.")
    node.check_needs(known)

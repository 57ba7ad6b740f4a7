"""The nodes that an experiment wants, with all that they need, each after its inputs."""

import collections
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.nodes.registry import registered_class
from pinfold.spec.components import component_of
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.model import Transformer
from pinfold.spec.node import Node, Reference, is_reference, needs_of, split_reference
from pinfold.store.documents import digest
from pinfold.store.runs import RUN_ID

MAX_DEPTH = 200


@dataclass(frozen=True)
class Graph:
    nodes: dict[str, Node]
    """The nodes by name, each after the nodes that it depends on."""
    assumed_shapes: dict[str, Transformer]
    """The assumed shape of each run whose model is `pretrained(NODE)`."""
    keys: dict[str, str]
    """Each node's provisional id until its inputs are made. It follows from the settings alone."""
    needed_steps: dict[str, list[int]]
    """Maps each run to the steps whose checkpoints are read, even by nodes that `--only` omits."""

    @classmethod
    def of(cls, known: Mapping[str, Node], wanted: Iterable[str], experiment: str) -> "Graph":
        graph = cls({}, {}, {}, _needed_steps(known))

        def add(name: str, route: Sequence[str]) -> None:
            if name in route:
                cycle = " needs ".join([*route[route.index(name) :], name])
                raise InputError(f"These nodes form a cycle: {cycle}. Take one input away.")
            if len(route) >= MAX_DEPTH:
                raise InputError(f"{route[0]} ends a chain of more than {MAX_DEPTH} nodes.")
            if name in graph.nodes:
                return
            node = known[name]
            _check_references(name, node, known)
            needs = [need for need in needs_of(node) if need in known]
            for need in needs:
                add(need, [*route, name])
            graph.nodes[name] = node
            need_keys = [graph.keys[need] for need in needs]
            graph.keys[name] = digest([experiment, node.to_dict(), need_keys])[:16]
            if node.assumed_shape:
                graph.assumed_shapes[name] = node.assumed_shape

        for name in wanted:
            add(name, [])
        return graph

    @property
    def has_edges(self) -> bool:
        return any(node.references for node in self.nodes.values())

    def to_dict(self) -> Mapping[str, object]:
        return {
            "nodes": {
                name: [component_of(type(node)), node.to_dict()]
                for name, node in self.nodes.items()
            },
            "assumed_shapes": {
                name: shape.to_dict() for name, shape in self.assumed_shapes.items()
            },
            "keys": self.keys,
            "needed_steps": self.needed_steps,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Graph":
        return cls(
            {
                name: pkgutil.resolve_name(node_class).from_dict(settings)
                for name, (node_class, settings) in values["nodes"].items()
            },
            {
                name: Transformer.from_dict(shape)
                for name, shape in values["assumed_shapes"].items()
            },
            values["keys"],
            values["needed_steps"],
        )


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


def names_behind(name: str, nodes: Mapping[str, Node]) -> list[str]:
    """Return the names of the nodes whose model or settings a node may stand for."""
    if name not in nodes or not nodes[name].stands_for:
        return [name] if name in nodes else []
    paths = filter(is_reference, nodes[name].stands_for)
    return [behind for path in paths for behind in names_behind(split_reference(path)[0], nodes)]


def steps_read_by(node: Node, nodes: Mapping[str, Node]) -> dict[str, int]:
    """Map each run whose checkpoint a node may read to the step of that checkpoint."""
    setting, step = node.checkpoint_read or ("", 0)
    if setting not in node.references:
        return {}
    return dict.fromkeys(names_behind(split_reference(node.references[setting])[0], nodes), step)


def _needed_steps(nodes: Mapping[str, Node]) -> dict[str, list[int]]:
    needed: dict[str, list[int]] = {}
    for node in nodes.values():
        for run, step in steps_read_by(node, nodes).items():
            needed.setdefault(run, []).append(step)
    return needed

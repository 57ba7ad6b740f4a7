"""The nodes that an experiment wants, with all that they need, each after its inputs."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.graph.planning.branches import needed_steps
from pinfold.nodes.evaluate.spec import Evaluate
from pinfold.nodes.function.spec import Artifact, Best
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.artifact_kinds import ARTIFACT_CLASSES
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.model import Transformer
from pinfold.spec.node import Node, Reference, split_reference
from pinfold.store.documents import Document, digest
from pinfold.store.runs import RUN_ID

AnyNode = Run | Artifact | Best
KINDS: dict[str, type[AnyNode]] = {
    one.__name__: one for one in (Run, Best, *reversed(ARTIFACT_CLASSES))
}
"""Each before the class that it extends."""
MAX_DEPTH = 200
UNKNOWN_SHAPE = Transformer(layers=1, width=2, mlp_width=1, heads=1, vocab_size=1)
"""Stands in for a model that only a node's output can describe."""


@dataclass(frozen=True)
class Graph:
    nodes: dict[str, AnyNode]
    """By name, each after those that it needs."""
    assumed_shapes: dict[str, Transformer]
    """Of the runs whose model is `pretrained(NODE)`."""
    keys: dict[str, str]
    """A node's id until its inputs are made. It follows from the settings alone."""
    needed_steps: dict[str, list[int]]
    """Maps each run to the steps whose checkpoints are read, even by nodes that `--only` omits."""

    @classmethod
    def of(cls, known: Mapping[str, AnyNode], wanted: Iterable[str], experiment: str) -> "Graph":
        graph = cls({}, {}, {}, needed_steps(known))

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
            behind = [graph.keys[need] for need in needs]
            graph.keys[name] = digest([experiment, node.to_dict(), behind])[:16]
            weights = node.model.weights if isinstance(node, Run) else None
            if isinstance(weights, Reference) and weights.assumed_shape:
                graph.assumed_shapes[name] = weights.assumed_shape

        for name in wanted:
            add(name, [])
        return graph

    @property
    def has_edges(self) -> bool:
        return any(node.references for node in self.nodes.values())

    def to_dict(self) -> Document:
        return {
            "nodes": {name: [kind_of(node), node.to_dict()] for name, node in self.nodes.items()},
            "assumed_shapes": {name: one.to_dict() for name, one in self.assumed_shapes.items()},
            "keys": self.keys,
            "needed_steps": self.needed_steps,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Graph":
        return cls(
            {name: KINDS[kind].from_dict(node) for name, (kind, node) in values["nodes"].items()},
            {name: Transformer.from_dict(one) for name, one in values["assumed_shapes"].items()},
            values["keys"],
            values["needed_steps"],
        )


def kind_of(node: AnyNode) -> str:
    return next(name for name, kind in KINDS.items() if isinstance(node, kind))


def needs_of(node: Node) -> list[str]:
    """By name, or by id for a stored node."""
    return list(dict.fromkeys(split_reference(path)[0] for path in node.references.values()))


def collect(returned: Any) -> tuple[dict[str, AnyNode], list[str]]:
    """Every node that those returned lead to, by name; and the names of those returned."""
    is_many = isinstance(returned, Iterable) and not isinstance(returned, str)
    wanted: list[Any] = list(returned) if is_many else [returned]
    wanted = [one.node if isinstance(one, Reference) else one for one in wanted]
    if not wanted or not all(isinstance(one, Run | Artifact | Best) for one in wanted):
        raise InputError(
            f"The experiment must return a list of Run or Artifact, not {brief(returned)}."
        )
    for name, count in collections.Counter(one.label for one in wanted).items():
        if count > 1:
            raise InputError(f"{count} runs are named {name}. Give each its own name.")
    known: dict[str, AnyNode] = {}
    seen, waiting = set(), collections.deque(wanted)
    while waiting:
        if id(given := waiting.popleft()) in seen:
            continue
        seen.add(id(given))
        kind = KINDS[kind_of(given)]
        node = given if type(given) is kind else given.as_plain(kind)
        if known.setdefault(node.label, node) != node:
            raise InputError(f"Two different nodes are named {node.label}. Give each its own name.")
        waiting += (one.node for one in node.references.values() if isinstance(one, Reference))
    return known, [one.label for one in wanted]


def pretrained_from(given: Node | Reference) -> Transformer:
    """A model with a node's weights. Its shape is the run's, or is read once the node is made."""
    weights = (given if isinstance(given, Reference) else given.as_path()) / ""
    models = [one.model for one in _runs_behind(weights.node)]
    if any(model.is_custom for model in models):
        raise InputError(
            f"{weights.node.label} is a custom model, which has no Hugging Face format. Start from "
            "it with train.init."
        )
    shapes = [model.replace(weights=None).resolved() for model in models]
    are_alike = shapes and all(shape == shapes[0] for shape in shapes)
    weights.assumed_shape = shapes[0] if are_alike else UNKNOWN_SHAPE.resolved()
    return Transformer.from_dict(weights.assumed_shape.to_dict() | {"weights": weights})


def _runs_behind(node: Node) -> list[Run]:
    if isinstance(node, Best):
        candidates = (one.node for one in node.candidates if isinstance(one, Reference))
        return [run for candidate in candidates for run in _runs_behind(candidate)]
    if isinstance(node, Evaluate) and isinstance(node.model, Reference):
        return _runs_behind(node.model.node)
    return [node] if isinstance(node, Run) else []


def _holds_no_run(node: AnyNode | None) -> bool:
    return isinstance(node, Artifact) and not isinstance(node, Evaluate)


def _check_references(name: str, node: AnyNode, known: Mapping[str, AnyNode]) -> None:
    for setting, path in node.references.items():
        other, part = split_reference(path)
        if other not in known and not RUN_ID.fullmatch(other):
            raise InputError(
                f"{name}: {setting} names {brief(other)}, which is no node of this experiment and "
                f"no id. {list_choices(other, known)}"
            )
        if setting in node.declared_inputs and ("*" in part or "?" in part):
            raise InputError(f"{name}: {setting} is a pattern. An input is one file or one folder.")
        if setting == "train.init.run" and (part or _holds_no_run(known.get(other))):
            raise InputError(
                f"{name}: train.init takes a whole run, not {path}. For a model in Hugging Face "
                "format, use pinfold.pretrained."
            )
    if isinstance(node, Best):
        others = [known[one] for one in needs_of(node) if one in known]
        if all(any(isinstance(one, kind) for one in others) for kind in (Run, Artifact)):
            raise InputError(f"{name} has runs and artifacts as candidates. Give it one kind.")

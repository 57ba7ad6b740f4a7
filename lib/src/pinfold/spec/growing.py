"""The base of the nodes that add further nodes to the graph, and the results that they read."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pinfold.spec.base import Spec
from pinfold.spec.node import Node, Reference

MAX_GROWN = 10_000
"""The highest limit that a search or a loop may be given."""
MAX_SEEDS = 1000
_LONGEST_NAME = 120


class GrowingNode(Node):
    """A node that has no job, and that asks for further nodes as it reads their results."""

    has_job: ClassVar[bool] = False
    grows: ClassVar[bool] = True

    @property
    def templates(self) -> list[Node]:
        """The nodes that it is given to start from. None of them is made unless it asks for it."""
        raise NotImplementedError

    @property
    def may_add_runs(self) -> bool:
        return any(map(_leads_to_a_run, self.templates))

    def to_dict(self) -> dict[str, Any]:
        return {name: as_json(value) for name, value in self._values().items()}


@dataclass(frozen=True, kw_only=True)
class Finished:
    """A node that has ended, as a loop is told of it."""

    node: Any
    """The node's settings. For a search or a `best`, this is the winner."""
    state: Literal["done", "diverged"]
    """How the node ended. One that was never made, as it needs a diverged run, is `diverged`."""
    final: Mapping[str, int | float | None] = field(default_factory=dict)
    """The node's final metrics, without throughput. They are empty if the node has diverged."""
    path: str | None = None
    """An artifact's output or a run's folder, which is a URL if the store is remote."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """The keys that a search or a comparison adds to its JSON, such as `verdict`."""


def as_json(value: object) -> Any:
    """Return a setting that may hold nodes or sections, at any depth, as JSON holds it."""
    if isinstance(value, Spec):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    return value if isinstance(value, int | float | str | None) else str(value)


def joined_name(*parts: str) -> str:
    """Join the parts of a grown node's name. One that is too long ends in a hash of the whole."""
    name = "-".join(parts)
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _leads_to_a_run(node: Node) -> bool:
    if isinstance(node, GrowingNode):
        return node.may_add_runs
    read = (path.node for path in node.references.values() if isinstance(path, Reference))
    return node.trains or any(map(_leads_to_a_run, read))

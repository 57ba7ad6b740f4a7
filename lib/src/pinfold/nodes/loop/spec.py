"""The node whose rounds a generator of the experiment decides."""

from typing import Annotated, ClassVar

from pinfold.spec.components import check_component, check_options
from pinfold.spec.declarations import check_parameters
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Range
from pinfold.spec.growing import MAX_GROWN, GrowingNode
from pinfold.spec.node import Node, check_name
from pinfold.spec.signature import Call


class Loop(GrowingNode):
    """A generator that yields nodes, is sent their results, and may return a node to stand for."""

    kind: ClassVar[str] = "pinfold.nodes.loop.plan:LoopKind"

    function: str
    """The generator's `MODULE:NAME`, in a module beside `launch.py`."""
    max_nodes: Annotated[int, Range(at_least=1, at_most=MAX_GROWN)]
    """The most runs and artifacts that it may ask for, with all that they need or grow."""
    nodes: dict | None = None  # type: ignore[type-arg]
    """Nodes, or lists of nodes, by the name of their parameter. Only what it yields is made."""
    options: dict | None = None  # type: ignore[type-arg]
    """Values that JSON can hold, by the name of their parameter."""

    def _check(self) -> None:
        check_name(self.name)
        check_component(self.function, f"The function of {self.name}", "loops:ladder")
        check_parameters(self.name, self.nodes or {}, self.options or {})
        for parameter, given in (self.nodes or {}).items():
            if not all(isinstance(node, Node) for node in _listed(given)):
                raise InputError(
                    f"{self.name}: nodes[{parameter!r}] must be a node or a list of nodes, not "
                    f"{brief(given)}. Other values go in options."
                )
        for parameter, value in (self.options or {}).items():
            if isinstance(value, Node):
                raise InputError(
                    f"The option {parameter} of {self.name} is a node. Move it to nodes."
                )
        check_options(self.options or {}, self.name)

    @property
    def call(self) -> Call:
        return Call(self.name, self.function, (), {}, self.options or {}, tuple(self.nodes or {}))

    @property
    def templates(self) -> list[Node]:
        return [node for given in (self.nodes or {}).values() for node in _listed(given)]

    @property
    def may_add_runs(self) -> bool:
        return True

    @property
    def most_jobs(self) -> int:
        return self.max_nodes


def _listed(given: object) -> list[Node]:
    return list(given) if isinstance(given, list | tuple) else [given]  # type: ignore[list-item]

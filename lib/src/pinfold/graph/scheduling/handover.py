"""Handing a graph to a background launcher, which runs the same harness in the same environment.

It is pickled, since JSON would lose the node behind each reference, which a growing node needs.
"""

import base64
import copy
import io
import pickle
from typing import Any, cast

from pinfold.graph.planning.graph import Graph, as_registered
from pinfold.spec.node import Node


class _GraphPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A subclass in launch.py cannot be imported there.
        if isinstance(value, Node) and (plain := as_registered(value)) is not value:
            return copy.copy, (plain,)
        return NotImplemented


def pickled(graph: Graph) -> str:
    # The nodes go first and in order, so that a long chain of references needs no deep recursion.
    _GraphPickler(stream := io.BytesIO()).dump([*graph.nodes.values(), graph])
    return base64.b64encode(stream.getvalue()).decode()


def unpickled(text: str) -> Graph:
    return cast(Graph, pickle.loads(base64.b64decode(text))[-1])

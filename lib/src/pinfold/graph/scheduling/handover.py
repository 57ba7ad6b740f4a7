"""Handing a graph to a background launcher, which runs the same harness in the same environment.

It is pickled, since JSON would lose the node behind each reference, which a growing node needs.
"""

import base64
import copy
import io
import pickle
from collections.abc import Callable
from typing import Any, cast

from pinfold.graph.planning.graph import Graph
from pinfold.spec.base import Spec

_PLAIN: dict[type, Callable[[Any], object]] = {
    str: str.__str__,
    **{base: base for base in (int, float, list, tuple, dict)},
}


class _GraphPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle an instance of the user's own class as its base, since launch.py is not run."""
        if isinstance(value, type) or _is_ours(type(value)):
            return NotImplemented
        if isinstance(value, Spec):
            return copy.copy, (value.as_plain(next(filter(_is_ours, type(value).__mro__))),)
        for base, plain in _PLAIN.items():
            if isinstance(value, base) and type(value) is not base:
                return copy.copy, (plain(value),)
        return NotImplemented


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("pinfold.")


def pickled(graph: Graph) -> str:
    # The nodes go first and in order, so that a long chain of references needs no deep recursion.
    _GraphPickler(stream := io.BytesIO()).dump([*graph.nodes.values(), graph])
    return base64.b64encode(stream.getvalue()).decode()


def unpickled(text: str) -> Graph:
    return cast(Graph, pickle.loads(base64.b64decode(text))[-1])

"""The classes of node. Each is public under its name here, as in `pinfold.Run`."""

import pkgutil
from collections.abc import Mapping
from typing import Any, cast

from pinfold.spec.components import component_of
from pinfold.spec.node import Node
from pinfold.spec.walking import closest_class

NODE_CLASSES = {
    "Run": "pinfold.nodes.train.spec.run:Run",
    "Artifact": "pinfold.nodes.function.spec:Artifact",
    "Map": "pinfold.nodes.map.spec:Map",
    "Decontaminate": "pinfold.nodes.map.spec:Decontaminate",
    "Deduplicate": "pinfold.nodes.map.spec:Deduplicate",
    "Sample": "pinfold.nodes.map.spec:Sample",
    "TrainTokenizer": "pinfold.nodes.tokenizer.spec:TrainTokenizer",
    "Benchmark": "pinfold.nodes.evaluate.spec:Benchmark",
    "Evaluate": "pinfold.nodes.evaluate.spec:Evaluate",
    "Best": "pinfold.nodes.select.spec:Best",
    "Search": "pinfold.nodes.search.spec:Search",
    "Compare": "pinfold.nodes.compare.spec:Compare",
    "Loop": "pinfold.nodes.loop.spec:Loop",
    "Published": "pinfold.nodes.published.spec:Published",
}


def registered_class(node: Node) -> type[Node] | None:
    """Return the node's class, or the nearest registered class that it extends."""
    registered = NODE_CLASSES.values()
    return next((base for base in type(node).__mro__ if component_of(base) in registered), None)


def class_of_stored(stored: Mapping[str, Any]) -> type[Node]:
    """Return the class of the node that a record or a launcher's JSON describes in its `spec`.

    Where it names no class that this harness has, the settings decide.
    """
    if component := NODE_CLASSES.get(stored.get("node_class", "")):
        return cast(type[Node], pkgutil.resolve_name(component))
    return closest_class(map(pkgutil.resolve_name, NODE_CLASSES.values()), stored["spec"])

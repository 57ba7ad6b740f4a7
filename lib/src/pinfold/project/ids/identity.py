"""A node's id: the hash of all that decides its result, and of nothing else."""

from collections.abc import Mapping
from typing import Any

from pinfold.spec.node import Node
from pinfold.spec.walking import settings_in_id
from pinfold.store.documents import digest
from pinfold.store.records import SettingsJson


def deciding_settings(node: Node) -> SettingsJson:
    """Return a node's settings without labels, placement, and the paths that stand for content."""
    return settings_in_id(type(node), node.to_dict())


def node_id(node: Node, inputs: Mapping[str, Any]) -> str:
    """Return a node's id. `inputs` holds the hashes of all that it reads, and of its code."""
    return digest({"spec": deciding_settings(node), "inputs": inputs})[:16]


def map_key(node: Node, inputs: Mapping[str, Any]) -> str:
    """Return the key under which maps that differ only in their source's files share shards."""
    return node_id(node, {key: inputs[key] for key in inputs if key not in ("source", "names")})


def recipe_id(run: Node, inputs: Mapping[str, Any]) -> str:
    """Return the key that runs share if they differ only in their seeds."""
    return node_id(run.override({"train.seed": 0, "data.seed": 0}), inputs)

"""Copies of a node with other settings or another seed, as searches and comparisons make them."""

from collections.abc import Mapping
from typing import Any

from pinfold.nodes.select.spec import Choosing
from pinfold.spec.errors import InputError
from pinfold.spec.growing import joined_name
from pinfold.spec.node import Node, Reference, split_reference


def subject_of(node: Node) -> Any:
    """Return the node whose settings are varied, which for an evaluation is the run it scores.

    A search or a `best` gives a node that will take its winner's settings.
    """
    subject = scored.node if (scored := _scored_by(node)) else node
    return subject.derive({"name": subject.name}) if isinstance(subject, Choosing) else subject


def variant(node: Node, name: str, changes: Mapping[str, object]) -> Node:
    """Return a copy of a node with these changes. An evaluation's copy scores the changed run."""
    changed: Node = subject_of(node).override({**changes, "name": name})
    if not (scored := _scored_by(node)):
        return changed
    model = changed / split_reference(scored)[1]
    return node.override({"name": joined_name(name, node.name), "model": model})


def seed_setting(node: Node) -> str:
    """Return the path of the setting that seeds a node's subject."""
    subject = subject_of(node)
    if subject.trains:
        return "train.seed"
    if subject.stands_for or not subject.has_job:
        raise InputError(f"{subject.label} has no seed to vary. Give a run, or an artifact.")
    return "options.seed"


def seed_of(node: Node) -> int:
    seed = subject_of(node).get(seed_setting(node)) or 0
    if not isinstance(seed, int):
        raise InputError(f"The seed of {node.label} must be a whole number, not {seed!r}.")
    return seed


def _scored_by(node: Node) -> Reference | None:
    model = node.stands_for[0] if node.has_job and node.stands_for else None
    return model if isinstance(model, Reference) else None

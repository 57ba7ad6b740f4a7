"""What planning says of a node: its id, its folder, and the hashes that they come from."""

import abc
import glob
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pinfold.graph.context import LaunchContext
from pinfold.project.ids.imports import Imports
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.field_types import Use
from pinfold.spec.node import Node
from pinfold.store.location import Location
from pinfold.store.records import KindHeader, Record
from pinfold.store.runs import NodeFolder


@dataclass(frozen=True, kw_only=True)
class Plan[N: Node]:
    """A node with its id. A kind of node may add fields in a subclass."""

    node: N
    """The node with absolute paths, and with one spelling for each setting."""
    id: str
    folder: NodeFolder
    inputs: dict[str, str] = field(default_factory=dict)
    """The hashes that go into the id, which cover what the node reads and its code."""
    provisional: bool = False
    """Whether the id will change once an input that planning did not read has been hashed."""
    imports: Imports | None = None
    """The code that the node imports, or None if the node is known only from its record."""
    header: KindHeader = field(default_factory=KindHeader)
    """Further fields that the node's record starts with."""
    large_sources: dict[str, str] = field(default_factory=dict)
    """The digests of the remote sources that take long to hash, by path."""
    preparation: "Preparation | None" = None

    @property
    def known(self) -> "Plan[N] | None":
        """The plan as far as it can be made yet."""
        return self

    @property
    def sized(self) -> N | None:
        """The node to check against the hardware, or None if it has no job or no known size."""
        return self.node if self.node.has_job else None

    @property
    def passes_on(self) -> tuple[str, ...]:
        """The names of the nodes that a node with no job has been found to stand for."""
        return ()

    @property
    def outcome(self) -> str:
        """One sentence on what planning has decided for a node with no job."""
        return ""


@dataclass(frozen=True, kw_only=True)
class Preparation(Plan[Any], abc.ABC):
    """A node that planning adds ahead of another, such as the one that tokenizes a run's data."""

    @property
    def sized(self) -> None:
        """Always None, because a preparation is checked only when it is about to start."""
        return None

    @property
    @abc.abstractmethod
    def shared_work(self) -> list[str]:
        """Keys for its work. Preparations that share a key take turns, so the work is done once."""

    @abc.abstractmethod
    def is_ready(self, context: LaunchContext) -> bool:
        """Return whether it has been made, and what it made is still there."""

    @abc.abstractmethod
    def check(self) -> None:
        """Raise InputError if the node that it prepares would be refused afterwards."""

    @abc.abstractmethod
    def problems(self, context: LaunchContext) -> "Problems": ...


@dataclass(frozen=True, kw_only=True)
class Waiting[N: Node](Plan[N]):
    """A node that has no final id, since not all of its inputs have been made.

    Nothing is ever written into its folder, which only gives a name to a request to stop.
    """

    waits_for: tuple[str, ...] = ()
    preview: Plan[N] | None = None
    """A provisional plan, or None if a node that it waits for decides its length or its model."""
    stand_in: N | None = None
    """A node of the same size to check against the hardware, or None if its model is unknown."""
    problem: str | None = None
    """The reason why the node cannot use its inputs, although they have been made."""

    @property
    def known(self) -> Plan[N] | None:
        return self.preview

    @property
    def sized(self) -> N | None:
        return self.stand_in


class Problems(NamedTuple):
    """Why a node cannot work where it is sent."""

    doubts: list[str]
    """The problems that rest on an estimate or on the profile, and that `--force` overrules."""
    faults: list[str]


class Reading(NamedTuple):
    """A reference from one node's setting into another node, which has finished."""

    reader: str
    setting: str
    use: Use
    is_source: bool
    """Whether the setting is the path of a source, and so may be a pattern."""
    name: str
    """The name of the node that is read."""
    folder: NodeFolder
    record: Record
    part: str
    """The path within that node's output."""

    def within(self, root: Location, part: str, files: Collection[str]) -> str:
        """Return the path of a part of an output that holds these files, if it is there."""
        is_there = any(f"{file}/".startswith(f"{part}/") for file in files)
        if part and not is_there and not (self.is_source and glob.has_magic(part)):
            tops = sorted({file.partition("/")[0] for file in files})
            choices = list_choices(part, tops[:30]) if files else "It is empty."
            raise InputError(
                f"{self.reader}: {self.setting} is {part} in {self.name}, which has none. {choices}"
            )
        return str(root / part if part else root)


AnyPlan = Plan[Any]


def workable_among(plans: Iterable[AnyPlan]) -> list[AnyPlan]:
    """Return the plans that have a final id and a job of their own."""
    return [plan for plan in plans if plan.node.has_job and not isinstance(plan, Waiting)]

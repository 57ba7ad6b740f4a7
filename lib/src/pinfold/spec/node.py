"""The base of all nodes of the graph. A node has a name, and can be used in place of a path."""

import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self

from pinfold.spec.base import Spec
from pinfold.spec.declarations import Declarations
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import NODE_SCHEME, Use
from pinfold.spec.sources import Source
from pinfold.spec.walking import paths_in

NAME = re.compile(r"\w[\w.+=-]{0,119}")


Scale = Literal["smoke", "laptop", "full"]


class Reference(str):
    """A path `node://NAME/PART` that carries its node. As text, it fits any path setting."""

    node: "Node"
    assumed_shape: Any = None
    """The placeholder model that `pretrained` sets, until the node's own model can be read."""

    def __truediv__(self, part: str) -> "Reference":
        if not isinstance(part, str | PurePosixPath):
            raise InputError(f"A part of {self.node.name} is a relative path, not {brief(part)}.")
        longer = Reference(f"{self}/{part}".removesuffix("/"))
        longer.node = self.node
        split_reference(longer)
        return longer


class Derived(Spec):
    """The mark of a node that takes the settings of the winner of a `best` or a search.

    Until the winner is known, the node holds a candidate's settings.
    """

    section = "derived"

    best: str
    changed: tuple[str, ...]
    """The paths of the settings that are the node's own."""


class Node(Spec):
    """The settings of one node of the graph. Each kind of node has its own subclass."""

    kind: ClassVar[str]
    """The `MODULE:NAME` of the `NodeKind` that plans such nodes. Only a launcher imports it."""
    has_job: ClassVar[bool] = True
    """Whether the node has a job. A node without one makes nothing, and only stands for another."""
    trains: ClassVar[bool] = False
    """Whether the node takes steps and saves checkpoints. `prepare` leaves such nodes out.

    The store keeps them at its top level, and all other nodes under `artifacts/`.
    """
    grows: ClassVar[bool] = False
    """Whether the node adds further nodes to the graph, as a `GrowingNode` does."""

    name: Annotated[str, Use.NOT_IN_ID]
    """A label for people. It is not in the id, so renaming a node does not make it again."""
    derived: Annotated[Derived | None, Use.NOT_IN_ID] = None
    """The mark that `derive` sets. Planning replaces it with the winner's settings."""

    def replace(self, /, **changes: object) -> Self:
        return super().replace(**(self._noting(changes) | changes))

    def override(self, changes: Mapping[str, object]) -> Self:
        return super().override({**changes, **self._noting(changes)})

    def _noting(self, paths: Iterable[str]) -> dict[str, object]:
        """Return the change that marks these settings of a derived node as its own."""
        if not self.derived or "derived" in paths:
            return {}
        changed = tuple(dict.fromkeys([*self.derived.changed, *paths]))
        return {"derived": self.derived.replace(changed=changed)}

    def __truediv__(self, part: str) -> Reference:
        return self.as_path() / part

    def as_path(self) -> Reference:
        reference = Reference(NODE_SCHEME + self.label)
        reference.node = self
        return reference

    @property
    def label(self) -> str:
        return self.name

    @property
    def most_jobs(self) -> int:
        """The most nodes with a job that this node amounts to, not counting what it refers to."""
        return int(self.has_job)

    @property
    def stands_for(self) -> tuple[str, ...]:
        """The paths of the nodes whose model or settings this one passes on, if not its own."""
        return ()

    @property
    def checkpoint_read(self) -> tuple[str, int] | None:
        """The setting that names a run, and the step of the checkpoint that is read of that run."""
        return None

    @property
    def assumed_shape(self) -> Any:
        """The model that stands in for this node's until another node has made the real one."""
        return None

    @property
    def wants_accelerator(self) -> bool:
        return False

    @property
    def second_environment(self) -> str | None:
        """The name of the environment that the node's function runs in, if not the usual one."""
        return None

    @property
    def uses_wandb(self) -> bool:
        return False

    def check_needs(self, known: Mapping[str, "Node"]) -> None:
        """Raise InputError if a node that this one refers to is of the wrong kind."""

    @functools.cached_property
    def locations(self) -> dict[str, str]:
        """Every path, URL or node that this node reads, by setting."""
        settings = paths_in(type(self), self.to_dict())
        return {name: setting.path for name, setting in settings.items()}

    @functools.cached_property
    def sources(self) -> dict[str, Source]:
        """The sources of the rows that the node reads, by setting."""
        return self.sections(Source)

    @functools.cached_property
    def declarations(self) -> dict[str, Declarations]:
        """The sections that name the experiment's code or declare inputs, by prefix, as `loss.`."""
        sections = {f"{path}.": section for path, section in self.sections(Declarations).items()}
        if isinstance(self, Declarations):
            sections = {"": self, **sections}
        return {
            prefix: section
            for prefix, section in sections.items()
            if section.is_guarded or section.declares_anything
        }

    def is_source_path(self, setting: str) -> bool:
        """Return whether one of the node's `locations` is the path of a source."""
        return setting.rpartition(".")[0] in self.sources

    def with_paths(self, paths: Mapping[str, str]) -> Self:
        """Return a copy with other `locations`, in which each source keeps its declared size."""
        declared = {
            f"{setting}.{name}": source.get(name)
            for setting, source in self.sources.items()
            for name in source.alternatives[0][1:]
        }
        return self.override({**paths, **declared})

    @property
    def declared_inputs(self) -> dict[str, str]:
        """The inputs of all the node's functions, by setting."""
        return {
            f"{prefix}inputs.{name}": path
            for prefix, section in self.declarations.items()
            for name, path in (section.inputs or {}).items()
        }

    @property
    def references(self) -> dict[str, str]:
        """The `locations` that refer to other nodes, and the `best` that a derived node follows."""
        paths = self.locations | ({"derived.best": self.derived.best} if self.derived else {})
        return {setting: path for setting, path in paths.items() if is_reference(path)}


def is_reference(path: str) -> bool:
    return path.startswith(NODE_SCHEME)


def split_reference(path: str) -> tuple[str, str]:
    """Split a reference into the node's name and the path within that node's output."""
    name, _, part = path.removeprefix(NODE_SCHEME).partition("/")
    if part.startswith("/") or ".." in part.split("/"):
        raise InputError(f"{brief(part)} leads out of {name}. Give a path within its output.")
    return name, "/".join(PurePosixPath(part).parts)


def check_name(text: str, what: str = "name") -> None:
    if not NAME.fullmatch(text):
        raise InputError(
            f"The {what} {brief(text)} must be 1 to 120 letters, digits or . _ + = -, "
            "and start with a letter or digit."
        )


def check_published_name(text: str) -> str:
    """Return the name of a published result, if it is `EXPERIMENT/NAME`."""
    experiment, _, name = text.partition("/") if isinstance(text, str) else ("", "", "")
    if not (re.fullmatch(r"[^./@][^/@]*", experiment) and NAME.fullmatch(name)):
        raise InputError(
            f"A published result is EXPERIMENT/NAME, as in exp199/cooldown, not {brief(text)}. For "
            'a part of it, write pf.published("exp199/corpus") / "train.jsonl".'
        )
    return text


def needs_of(node: Node) -> list[str]:
    """Return the names of the nodes that a node refers to. A stored node's name is its id."""
    return list(dict.fromkeys(split_reference(path)[0] for path in node.references.values()))


def nodes_behind(node: Node) -> list[Node]:
    """Follow `stands_for` through references, to the nodes that stand only for themselves."""
    if not node.stands_for:
        return [node]
    known = (path.node for path in node.stands_for if isinstance(path, Reference))
    return [behind for other in known for behind in nodes_behind(other)]

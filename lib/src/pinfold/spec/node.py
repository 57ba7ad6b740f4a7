"""What all nodes of the graph share: a name, and standing where a path is asked for."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, Self

from pinfold.spec.base import Spec
from pinfold.spec.declarations import Declarations
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import NODE_SCHEME

NAME = re.compile(r"\w[\w.+=-]{0,119}")


class Reference(str):
    """`node://NAME/PART`. As text it can stand in any path setting, and it carries its node."""

    node: "Node"
    assumed_shape: Any = None
    """From `pretrained`: the model that stands in until the node's own can be read."""

    def __truediv__(self, part: str) -> "Reference":
        if not isinstance(part, str | PurePosixPath):
            raise InputError(f"A part of {self.node.name} is a relative path, not {brief(part)}.")
        longer = Reference(f"{self}/{part}".removesuffix("/"))
        longer.node = self.node
        split_reference(longer)
        return longer


class Derived(Spec):
    """Marks a node whose settings are a winner's. Until that is known, it holds a candidate's."""

    section = "derived"

    best: str
    changed: tuple[str, ...]
    """The paths of the settings that are the node's own."""


class Node(Spec):
    name: str
    """A label for people. It is not in the id, so renaming a node does not make it again."""
    derived: Derived | None = None
    """Set by `derive`. Planning replaces it with the winner's settings."""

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
    def stands_for(self) -> str | None:
        """The path of the model that it stands for among a `best`'s candidates, if not its own."""
        return None

    @property
    def locations(self) -> dict[str, str]:
        """Every path, URL or node that this one reads, by setting."""
        raise NotImplementedError

    @property
    def declarations(self) -> dict[str, Declarations]:
        """What its functions declare, by the prefix of their settings, such as `loss.`."""
        return {}

    @property
    def declared_inputs(self) -> dict[str, str]:
        """The inputs of all its functions, by setting."""
        return {
            f"{prefix}inputs.{name}": path
            for prefix, section in self.declarations.items()
            for name, path in (section.inputs or {}).items()
        }

    @property
    def references(self) -> dict[str, str]:
        """Those of its locations that are nodes."""
        paths = self.locations | ({"derived.best": self.derived.best} if self.derived else {})
        return {setting: path for setting, path in paths.items() if is_reference(path)}


def is_reference(path: str) -> bool:
    return path.startswith(NODE_SCHEME)


def split_reference(path: str) -> tuple[str, str]:
    """The node's name, and the path within its output."""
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

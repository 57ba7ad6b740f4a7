"""What all nodes of the graph share: a name, and standing where a path is asked for."""

import re
from pathlib import PurePosixPath
from typing import Any

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError, brief
from pinfold.spec.kinds import NODE_SCHEME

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


class Node(Spec):
    name: str
    """A label for people. It is not in the id, so renaming a node does not make it again."""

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
    def locations(self) -> dict[str, str]:
        """Every path, URL or node that this one reads, by setting."""
        raise NotImplementedError

    @property
    def references(self) -> dict[str, str]:
        """Those of its locations that are nodes."""
        return {setting: path for setting, path in self.locations.items() if is_reference(path)}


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

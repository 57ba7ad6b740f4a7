"""The node that stands for another experiment's published result."""

import re
from typing import ClassVar

from pinfold.spec.node import Node, check_name, check_published_name


class Published(Node):
    """A node that stands for the version of a published result that the experiment's lock fixes."""

    kind: ClassVar[str] = "pinfold.nodes.published.plan:PublishedKind"
    has_job: ClassVar[bool] = False

    result: str
    """The result's name, as `EXPERIMENT/NAME`."""

    def _check(self) -> None:
        check_name(self.name)
        check_published_name(self.result)


def published(name: str) -> Published:
    """Return a node for a published result, such as `exp199/cooldown`, to use as any other node."""
    label = re.sub(r"[^\w.+=-]", ".", check_published_name(name)).lstrip(".+=-")
    return Published(name=label[:120], result=name)

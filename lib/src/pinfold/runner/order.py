"""What a function's process is told when it starts."""

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

from pinfold.guard.imports import ImportLimits
from pinfold.guard.policy import Policy
from pinfold.spec.signature import Call


@dataclass(frozen=True)
class Order:
    """What a function's process is told first."""

    role: str
    """`MODULE:NAME` of what calls the function there. It gets this order and the connection."""
    call: Call
    code: str
    """The folder with the experiment's modules."""
    policy: Policy | None
    """None for a function of the harness."""
    limits: ImportLimits
    secrets: tuple[str, ...]
    """The names of the environment variables whose values must not appear in an error."""
    arguments: dict[str, object]
    """What a function of the harness takes beside its inputs and options."""


Role = Callable[[Order, Connection], object]

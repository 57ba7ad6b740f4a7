"""What a function's process is told when it starts."""

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

from pinfold.guard.imports import ImportLimits
from pinfold.guard.policy import Policy
from pinfold.spec.signature import Call


@dataclass(frozen=True)
class FunctionOrder:
    """The first message that a function's process gets from its worker."""

    role: str
    """The `MODULE:NAME` of the function's caller, which gets this order and the connection."""
    call: Call
    code: str
    """The folder with the experiment's modules."""
    policy: Policy | None
    """The guard's policy, or None for a function of the harness, which is not guarded."""
    limits: ImportLimits
    secrets: tuple[str, ...]
    """The names of the environment variables whose values must not appear in an error."""
    arguments: dict[str, object]
    """The arguments that a function of the harness takes beside its inputs and options."""


Role = Callable[[FunctionOrder, Connection], object]

"""What a launch is asked for, beside its nodes."""

from dataclasses import dataclass

from pinfold.spec.node import Node


@dataclass(frozen=True)
class LaunchOptions:
    """What a launch is asked for, beside its nodes."""

    launched: float
    """A request to stop that is older than this is void."""
    trains: bool = True
    """False for `prepare`."""
    reuse: bool = False
    stop_at: int | None = None
    from_step: int | None = None
    rewound: tuple[str, ...] = ()
    """The names of the runs that go back to `from_step`."""
    placed: tuple[str, ...] = ()
    """Overrides that are not in the id, and so are lost on a run that has finished."""
    explains: bool = True
    """Say how a node differs from an earlier one of its name."""
    scored: tuple[str, ...] = ()
    """The names of the nodes that this graph scores or samples. Those runs need no validation."""

    def step_of(self, node: Node) -> int | None:
        """Return the step of the checkpoint that a run is to go back to, if any."""
        return self.from_step if {node.name, node.label} & set(self.rewound) else None

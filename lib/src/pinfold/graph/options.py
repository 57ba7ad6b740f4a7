"""The options of a launch."""

from dataclasses import dataclass

from pinfold.spec.node import Node


@dataclass(frozen=True)
class LaunchOptions:
    """The options of a launch, which apply to all of its nodes."""

    launched: float
    """The time of the launch. Any older request to stop is ignored."""
    trains: bool = True
    """Whether runs are trained, which they are not for `prepare`."""
    reuse: bool = False
    stop_at: int | None = None
    from_step: int | None = None
    rewound: tuple[str, ...] = ()
    """The names of the runs that go back to `from_step`."""
    placed: tuple[str, ...] = ()
    """The overridden settings that are not in the id, and so have no effect on a finished run."""
    explains: bool = True
    """Whether to say how a node differs from an earlier node of the same name."""
    scored: tuple[str, ...] = ()
    """The names of the nodes that this graph scores or samples. Those runs need no validation."""

    def step_of(self, node: Node) -> int | None:
        """Return the step of the checkpoint that a run is to go back to, if any."""
        return self.from_step if {node.name, node.label} & set(self.rewound) else None

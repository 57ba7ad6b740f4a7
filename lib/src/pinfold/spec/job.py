"""What a worker is told: everything is JSON, and nothing needs git or the experiment's code."""

from typing import Any, Literal

from pinfold.spec.base import Spec
from pinfold.spec.kinds import Count, Index
from pinfold.spec.run import Run

BUSY_EXIT_CODE = 75
"""A worker exits with this (sysexits' EX_TEMPFAIL) when another holds the run."""


class Job(Spec):
    section = "job"

    action: Literal["train", "export"] = "train"
    id: str
    store: str
    cluster: str
    run: Run
    """Resolved: steps counted, defaults spelled out, paths absolute."""
    header: dict  # type: ignore[type-arg]
    """What the run's record starts with: its inputs' hashes, closure and lineage."""
    step: Index | None = None
    """The checkpoint to train on from, or to export. Default: the latest."""
    stop_at: Count | None = None
    transformers_check: bool = False
    secrets: tuple[str, ...] = ()
    """By name."""

    @property
    def inputs(self) -> dict[str, Any]:
        return dict(self.header["inputs"])

"""A module for each scheduler. It submits, watches, reads logs and cancels, and nothing else."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

from pinfold.backends.bundle import Bundle
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import PinfoldError
from pinfold.store.documents import Document


class SchedulerError(PinfoldError):
    """The scheduler refused, or did not answer."""


@dataclass(frozen=True)
class JobState:
    state: Literal["queued", "running", "succeeded", "failed", "cancelled", "forgotten"]
    detail: str = ""

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")


class Backend(Protocol):
    """A `job` is what `submit` returned: JSON, with the `id` that the scheduler's tools take."""

    def problems(self) -> Iterator[str]:
        """Missing tools and credentials, found without contacting the scheduler."""

    def request(self, bundle: Bundle) -> Document:
        """All that `submit` sends beside the bundle's files. It needs no client."""

    def submit(self, bundle: Bundle) -> Document: ...

    def poll(self, job: Document) -> JobState: ...

    def output(self, job: Document) -> str:
        """The end of what the job printed outside its attempts' logs."""

    def cancel(self, job: Document) -> None: ...

    def close(self) -> None: ...


_open: list[tuple[Cluster, Backend]] = []


def backend_for(cluster: Cluster) -> Backend:
    """One for each profile, since a connection may take a tunnel and many seconds."""
    for known, backend in _open:
        if known == cluster:
            return backend
    module = importlib.import_module(f"{__name__}.{cluster.backend}")
    _open.append((cluster, getattr(module, f"{cluster.backend.title()}Backend")(cluster)))
    return _open[-1][1]


def close_backends() -> None:
    while _open:
        _open.pop()[1].close()

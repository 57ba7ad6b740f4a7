"""What starts jobs. Each back end has its own folder and its own kind of profile."""

import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, cast

from pinfold.project.locks.lock import Lock
from pinfold.spec.cluster import Cluster, ignored_by
from pinfold.spec.errors import InputError, PinfoldError, brief, list_choices
from pinfold.spec.job import Job
from pinfold.store.documents import Document
from pinfold.store.runs import NodeFolder, Status

BACKENDS = {
    "local": "pinfold.backends.local.backend:LocalBackend",
    "iris": "pinfold.backends.iris.backend:IrisBackend",
    "slurm": "pinfold.backends.slurm.backend:SlurmBackend",
    "modal": "pinfold.backends.modal.backend:ModalBackend",
    "kubernetes": "pinfold.backends.kubernetes.backend:KubernetesBackend",
}


class SchedulerError(PinfoldError):
    """The scheduler refused, or did not answer."""


@dataclass(frozen=True)
class JobState:
    state: Literal["queued", "running", "succeeded", "failed", "cancelled", "forgotten"]
    detail: str = ""

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")


@dataclass(frozen=True)
class End:
    failure: str | None = None
    """Why the job failed, in case the record lacks it: a worker cannot write to a full disk."""
    again: bool = False
    """Whether the job is still to be done, because another job held the run."""


class Tracked(Protocol):
    """A job that a launcher has started or adopted."""

    job: Job

    def poll(self) -> End | None: ...

    def status(self) -> Status: ...

    def leave(self, profile: str | None) -> bool:
        """Prepare for the launcher to end, and return whether it should still wait for `poll`."""

    def close(self) -> None: ...


class Backend(Protocol):
    """What starts jobs. A back end is made from a profile, whose class is its `profile`."""

    def problems(self) -> Iterator[str]:
        """Yield the tools and credentials that are missing, without contacting a scheduler."""

    def describe(self, job: Job, lock: Lock, folder: NodeFolder) -> Document:
        """Return all that `start` would send, with each file's text under `files`."""

    def start(self, job: Job, lock: Lock, folder: NodeFolder, earlier: int) -> Tracked | None:
        """Start a job, or return None if another launcher has submitted one since `earlier`.

        `earlier` is the number of submissions that the node had when this launcher looked.
        """

    def close(self) -> None: ...


_open: list[tuple[Cluster, Backend]] = []


def profile_of(backend: object) -> type[Cluster]:
    name = str(backend).lower()
    if name not in BACKENDS:
        raise InputError(f"backend cannot be {brief(backend)}. {list_choices(name, BACKENDS)}")
    return cast(type[Cluster], pkgutil.resolve_name(BACKENDS[name]).profile)


def cluster_from(settings: Mapping[str, Any]) -> Cluster:
    backend = settings.get("backend", "local")
    profile, backend = profile_of(backend), backend.lower()
    for section in BACKENDS.keys() - profile.field_types().keys():
        if settings.get(section) is not None:
            raise ignored_by(backend, section, section)
    for setting in profile.ignored:
        if settings.get(setting) is not None:
            users = [name for name in BACKENDS if setting not in profile_of(name).ignored]
            raise ignored_by(backend, setting, " or ".join(users))
    relevant = {
        k: value for k, value in settings.items() if k in profile.field_types() or k not in BACKENDS
    }
    return profile.from_dict(relevant | {"backend": backend})


def backend_for(cluster: Cluster) -> Backend:
    """Return a profile's back end, made once: connecting can take a tunnel and many seconds."""
    for known, backend in _open:
        if known == cluster:
            return backend
    _open.append((cluster, pkgutil.resolve_name(BACKENDS[cluster.backend])(cluster)))
    return _open[-1][1]


def close_backends() -> None:
    while _open:
        _open.pop()[1].close()

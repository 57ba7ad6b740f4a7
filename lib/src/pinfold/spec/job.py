"""What a worker is told: everything is JSON, and nothing needs git."""

import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

from pinfold.guard.imports import ImportLimits
from pinfold.spec.accelerators import Platform
from pinfold.spec.base import Spec
from pinfold.spec.components import component_of, module_of
from pinfold.spec.field_types import Count, Index
from pinfold.spec.node import Node

BUSY_EXIT_CODE = 75
"""A worker exits with this (sysexits' EX_TEMPFAIL) when another holds the run."""
INTERRUPTED_EXIT_CODE = 76
"""The attempt ended through no fault of the run, and the job should start again."""
STALLED_EXIT_CODE = 77
"""Rank 0 tells the others this, and each process starts again in its own place."""
HANDOVER_FILE = "handover"
"""Left in the job's folder by a worker that saved because its time limit was near."""
HOST_VARIABLE, RANK_VARIABLE = "PINFOLD_HOST", "PINFOLD_RANK"
"""Each back end translates its own into these."""
TUNING_VARIABLES = (
    "XLA_FLAGS",
    "XLA_PYTHON_CLIENT_",
    "LIBTPU_INIT_ARGS",
    "JAX_",
    "NCCL_",
    "PYTORCH_",
)
"""How the names start that are forwarded to workers, and recorded."""
NEVER_FORWARDED = ("JAX_PLATFORMS", "JAX_PLATFORM_NAME")
"""A laptop's `JAX_PLATFORMS=cpu` would train on the CPUs of a node full of GPUs."""
ERROR_PREFIX = "pinfold: "
"""Starts the line of a job's output that says why it failed."""
TASK_PREFIX = "In the task of "
"""Goes before a node's name in that line, in the output that the tasks of an array share."""


def first_error(lines: Iterable[str]) -> str | None:
    """The first rank's to speak: the others' are usually its echo."""
    return next((line.partition(ERROR_PREFIX)[2] for line in lines if ERROR_PREFIX in line), None)


class Placement(Spec):
    section = "placement"

    cluster: str = "local"
    platform: Platform | None = None
    """What the worker must find. None on the launcher's machine: whatever is installed there."""
    devices_per_node: Count | None = None
    nodes: Count = 1
    processes: Count = 1
    """On each node. torch needs one for each device."""
    environment: dict | None = None  # type: ignore[type-arg]
    """Variables that the worker sets before it imports a framework."""
    submission: Count | None = None
    """Its number among the run's submissions to a scheduler. None for a local worker."""
    gang: str = ""
    """Tells this job's ranks from those of another job for the same run."""
    retries: Index = 0
    shared_cache: str | None = None
    """Where the job finds what other machines have made of its data, and leaves its own."""
    tasks: Count | None = None
    """Of an array: each is started, and retried, by itself. Its rank is its number."""
    threads: Count | None = None
    """The size of a function's thread pools. None for a thread on each core."""
    shares_cores: bool = False
    """Whether the job has a thread on each core while other such jobs may run beside it."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.processes


@dataclass(frozen=True)
class FunctionStartup:
    """How the process of an artifact's function starts."""

    is_guarded: bool
    variables: list[str]
    """The names of the declared environment variables."""
    network: bool
    modules: list[str]
    """The harness's modules that the process will import."""
    limits: ImportLimits


class Job(Spec):
    """All that a worker is told about one node. Each kind of node has its own subclass."""

    section = "job"

    action: str
    """A word for the work, such as `train`, which a submission records."""
    id: str
    store: str
    placement: Placement = Placement()
    header: dict  # type: ignore[type-arg]
    """What the node's record starts with: its inputs' hashes, closure and lineage."""
    hidden_packages: tuple[str, ...] = ()
    """The locked packages that are not in the id, and that a function therefore cannot import."""
    worker_limits: dict | None = None  # type: ignore[type-arg]
    """The fields of the worker's own `ImportLimits`. None hides nothing from it."""
    experiment_files: tuple[str, ...] = ()
    """The names in the experiment's folder, by which the guard knows what a function missed."""
    framework_modules: tuple[str, ...] = ()
    """The modules through which the job imports its framework, if it has one."""
    secrets: tuple[str, ...] = ()
    """The names of the environment variables that hold secrets."""
    launcher: dict | None = None  # type: ignore[type-arg]
    """With `pinfold run`: how to start the experiment's own launcher, in place of our worker."""
    array: dict | None = None  # type: ignore[type-arg]
    """Maps node ids to submission numbers, if this job stands for an array with a task for each."""

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"job_class": component_of(type(self))}

    @property
    def node(self) -> Node:
        raise NotImplementedError

    @property
    def work(self) -> str:
        """The `MODULE:NAME` of the class that does the job's work in a worker."""
        raise NotImplementedError

    @property
    def inputs(self) -> dict[str, Any]:
        return dict(self.header["inputs"])

    def limits_of(self, is_guarded: bool) -> ImportLimits:
        """Return what a process of this job may import. Guarded code sees only the id's code."""
        if is_guarded:
            return ImportLimits(list(self.header["imports"]["harness"]), list(self.hidden_packages))
        return ImportLimits(**self.worker_limits or {})

    @property
    def worker_modules(self) -> list[str]:
        """The modules that a fork server may import ahead for the worker."""
        return [module_of(self.work)]

    @property
    def function_startup(self) -> FunctionStartup | None:
        """How the job's one function starts, if that has a process of its own."""
        return None

    @property
    def flops(self) -> float:
        """The FLOPs of a whole run's training steps, or 0 for a node that does not train."""
        return float((self.header.get("flops_per_token") or 0) * (self.header.get("tokens") or 0))

    @property
    def steps(self) -> int:
        """The step at which the job ends, or 0 if it takes no training steps."""
        return 0

    @property
    def cores(self) -> int:
        """The cores that it needs on this machine, or 0 if it takes them all or an accelerator."""
        return 0

    def with_share(self, threads: int | None) -> Self:
        """Return the job with thread pools of this size, unless it chooses their size itself."""
        return self

    @property
    def array_needs(self) -> object:
        """What a job must share with this one to join it in an array. None keeps it out of any."""
        return None

    @property
    def is_timed(self) -> bool:
        """Whether it measures its own speed, so that nothing else should use the machine."""
        return False

    @property
    def is_follow_up(self) -> bool:
        """Whether it adds to a node, as an export does, and leaves the node's state as it is."""
        return False

    @property
    def has_follow_up(self) -> bool:
        """Whether it leaves a part of its work to a further job."""
        return False

    @property
    def rewinds(self) -> bool:
        """Whether it has work to do even on a node that has finished."""
        return False


def job_from_dict(values: Mapping[str, Any]) -> Job:
    settings = dict(values)
    return cast(Job, pkgutil.resolve_name(settings.pop("job_class")).from_dict(settings))

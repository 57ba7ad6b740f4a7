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
"""The exit code (sysexits' EX_TEMPFAIL) of a worker that finds the run claimed by another."""
INTERRUPTED_EXIT_CODE = 76
"""The exit code of an attempt that ended through no fault of the run, and should start again."""
STALLED_EXIT_CODE = 77
"""The exit code after a stall. Rank 0 sends it to the other ranks, and each restarts in place."""
HANDOVER_FILE = "handover"
"""The file that a worker leaves in the job's folder when it saves near its time limit."""
HOST_VARIABLE, RANK_VARIABLE = "PINFOLD_HOST", "PINFOLD_RANK"
PROCESS_VARIABLE = "PINFOLD_PROCESS"
"""A process's number on its node, where the back end starts each process itself."""
"""The environment variables into which each back end translates its own host and rank."""
TUNING_VARIABLES = (
    "XLA_FLAGS",
    "XLA_PYTHON_CLIENT_",
    "LIBTPU_INIT_ARGS",
    "JAX_",
    "NCCL_",
    "PYTORCH_",
)
"""The prefixes of the environment variables that are forwarded to workers, and recorded."""
NEVER_FORWARDED = ("JAX_PLATFORMS", "JAX_PLATFORM_NAME")
"""Variables that workers never inherit: a laptop's `JAX_PLATFORMS=cpu` would leave GPUs idle."""
ERROR_PREFIX = "pinfold: "
"""The prefix of the line in a job's output that says why the job failed."""
RANK_DIED = "Its process or its host died."
"""All that the other ranks can tell of one that was killed. Its scheduler may know why."""
TASK_PREFIX = "In the task of "
"""The words before a node's name in an error line, in the output that an array's tasks share."""


def first_error(lines: Iterable[str]) -> str | None:
    """Return the first error in a job's output. Other ranks' errors usually only echo it."""
    return next((line.partition(ERROR_PREFIX)[2] for line in lines if ERROR_PREFIX in line), None)


class Placement(Spec):
    section = "placement"

    cluster: str = "local"
    platform: Platform | None = None
    """The platform that the worker must find. None, on the launcher's machine, accepts any."""
    devices_per_node: Count | None = None
    nodes: Count = 1
    processes: Count = 1
    """The number of processes on each node. torch needs one for each device."""
    environment: dict | None = None  # type: ignore[type-arg]
    """Variables that the worker sets before it imports a framework."""
    submission: Count | None = None
    """The job's number among the run's submissions to a scheduler. None for a local worker."""
    gang: str = ""
    """A token that tells this job's ranks from those of another job for the same run."""
    retries: Index = 0
    shared_cache: str | None = None
    """Where the job finds what other machines have made of its data, and leaves its own."""
    tasks: Count | None = None
    """The number of an array's tasks. Each starts and retries alone, and its rank is its number."""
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
    """The first entries of the node's record: its inputs' hashes, closure and lineage."""
    launch: str | None = None
    """The id of the launch that made the job, which its attempts record."""
    hidden_packages: tuple[str, ...] = ()
    """The locked packages that are not in the id, and that a function therefore cannot import."""
    worker_limits: dict | None = None  # type: ignore[type-arg]
    """The fields of the worker's own `ImportLimits`. None hides nothing from it."""
    supplies: dict | None = None  # type: ignore[type-arg]
    """The `SupplyOrder` of the locked tools, environment and extensions that the node needs."""
    experiment_files: tuple[str, ...] = ()
    """The names in the experiment's folder, by which the guard knows what a function missed."""
    framework_modules: tuple[str, ...] = ()
    """The modules through which the job imports its framework, if it has one."""
    secrets: tuple[str, ...] = ()
    """The names of the environment variables that hold secrets."""
    launcher: dict | None = None  # type: ignore[type-arg]
    """How to start the experiment's own launcher in place of a worker, under `pinfold run`."""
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
    def ignored_variables(self) -> tuple[str, ...]:
        """The environment variables that the worker does not inherit, as they could move bits."""
        return ()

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
        """The cores that the job needs locally, or 0 if it takes them all or an accelerator."""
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
        """Whether the job measures its own speed, so that nothing else should use the machine."""
        return False

    @property
    def is_follow_up(self) -> bool:
        """Whether the job adds to a node, as an export does, without changing the node's state."""
        return False

    @property
    def has_follow_up(self) -> bool:
        """Whether the job leaves a part of its work to a further job."""
        return False

    @property
    def rewinds(self) -> bool:
        """Whether the job has work to do even on a node that has finished."""
        return False


def job_from_dict(values: Mapping[str, Any]) -> Job:
    settings = dict(values)
    return cast(Job, pkgutil.resolve_name(settings.pop("job_class")).from_dict(settings))

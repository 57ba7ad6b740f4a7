"""What a worker is told: everything is JSON, and nothing needs git."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.accelerators import Platform
from pinfold.spec.artifact_kinds import AnyArtifact
from pinfold.spec.base import Spec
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


class Job(Spec):
    section = "job"

    action: Literal["train", "export", "build", "map", "deduplicate", "tokenize"]
    id: str
    store: str
    placement: Placement = Placement()
    header: dict  # type: ignore[type-arg]
    """What the node's record starts with: its inputs' hashes, closure and lineage."""
    hidden_packages: tuple[str, ...] = ()
    """Those that are locked, and are not in the id. The worker cannot import them."""
    experiment_files: tuple[str, ...] = ()
    """The names in the experiment's folder, by which the guard knows what a function missed."""
    framework_modules: tuple[str, ...] = ()
    """The modules through which the job imports its framework, if it has one."""
    secrets: tuple[str, ...] = ()
    """By name."""
    launcher: dict | None = None  # type: ignore[type-arg]
    """With `pinfold run`: how to start the experiment's own launcher, in place of our worker."""

    @property
    def node(self) -> Node:
        raise NotImplementedError

    @property
    def inputs(self) -> dict[str, Any]:
        return dict(self.header["inputs"])

    @property
    def flops(self) -> float:
        """The FLOPs of a whole run's training steps, or 0 for a node that does not train."""
        return float((self.header.get("flops_per_token") or 0) * (self.header.get("tokens") or 0))

    @property
    def leaves_export(self) -> bool:
        return False

    @property
    def rewinds(self) -> bool:
        """Whether it has work to do even on a node that has finished."""
        return False


class RunJob(Job):
    action: Literal["train", "export"] = "train"
    run: Run
    """Resolved: steps counted, defaults spelled out, paths absolute."""
    engine: str | None = None
    """`MODULE:NAME` of what opens it. Default: the one in `ENGINES`."""
    step: Index | None = None
    """The checkpoint to train on from, or to export. Default: the latest."""
    shorter_runs: tuple[str, ...] = ()
    """The ids of runs that are the start of this one, the longest first."""
    needed_steps: tuple[Index, ...] = ()
    """Other nodes will read the checkpoints of these steps, so they are never pruned."""
    stop_at: Count | None = None
    transformers_check: bool = False

    @property
    def node(self) -> Run:
        return self.run

    @property
    def rewinds(self) -> bool:
        return self.step is not None

    @property
    def leaves_export(self) -> bool:
        """To another job."""
        return self.action == "train" and self.run.is_exported_on_cpu


class ArtifactJob(Job):
    action: Literal["build", "map", "deduplicate", "tokenize"] = "build"
    artifact: AnyArtifact
    """Resolved: paths absolute, and options in their canonical form."""
    array: dict | None = None  # type: ignore[type-arg]
    """Maps node ids to submission numbers, if this job stands for an array with a task for each."""

    @property
    def node(self) -> Artifact:
        return self.artifact

    @property
    def arguments(self) -> dict[str, object]:
        """What a function of the harness takes beside its inputs."""
        return self.artifact.arguments | ({"job": self} if self.artifact.uses_a_model else {})


class ShardJob(ArtifactJob):
    """Its closure has the list of the shards to make."""

    action: Literal["map", "deduplicate", "tokenize"] = "map"
    workers: Count = 1
    """Processes, in each task."""
    run: Run | None = None
    """The one whose data it tokenizes."""

    @property
    def rewinds(self) -> bool:
        """Tokens are in a cache, which may have lost them."""
        return self.action == "tokenize"


def job_from_dict(values: Mapping[str, Any]) -> Job:
    kinds: dict[str, type[Job]] = {"build": ArtifactJob}
    kinds |= dict.fromkeys(["map", "deduplicate", "tokenize"], ShardJob)
    return kinds.get(values["action"], RunJob).from_dict(values)

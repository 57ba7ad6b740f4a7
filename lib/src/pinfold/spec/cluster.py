"""The settings that all cluster profiles share. They say where jobs go, and are in no node's id."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pinfold.spec.accelerators import Accelerator
from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Count, Index, NonNegative, Positive, Range
from pinfold.spec.job import NEVER_FORWARDED
from pinfold.spec.paths import check_path
from pinfold.spec.resources import Resources
from pinfold.spec.s3 import S3
from pinfold.spec.secrets import is_secret_name

Priority = Literal["batch", "interactive", "production"]
Nodes = Annotated[int, Range(at_least=1, at_most=4096)]
_VARIABLE = re.compile("[A-Z_][A-Z0-9_]*")
_FUNCTION_CPUS, _FUNCTION_GIB = 2, 8.0
"""The most of the profile's CPUs and memory that a function gets, unless it asks for more."""
_EXPORT_CPUS = 16


class Cluster(Spec):
    """A cluster profile. Each back end's subclass adds its own section and says what it can do."""

    ignored: ClassVar[tuple[str, ...]] = ("priority",)
    """The settings below that the back end has no use for."""
    has_queue: ClassVar[bool] = True
    """Whether jobs are handed to a scheduler, and so outlive their launcher."""
    has_tpus: ClassVar[bool] = False
    has_numeric_job_ids: ClassVar[bool] = False
    builds_images: ClassVar[bool] = False
    """Whether the back end installs a job's locked packages itself, without a script."""
    sends_secrets: ClassVar[bool] = True
    """Whether the launcher's secrets go with a job. Otherwise the cluster holds its own."""
    volume: ClassVar[str | None] = None
    """A folder that all of the back end's jobs see, and that caches compiled programs."""

    name: str = "local"
    backend: str = "local"
    store: str | None = None
    """The default for `--store`. A relative path starts at the profile's folder."""
    packages: str | None = None
    """A store with a package cache, which nodes install from. Default: the runs' own store."""
    secrets: tuple[str, ...] = ()
    """Names of environment variables that workers need. Never their values."""
    env: dict | None = None  # type: ignore[type-arg]
    accelerator: str | None = None
    device_memory_gib: Positive | None = None
    nodes: Nodes | None = None
    max_nodes: Nodes | None = None
    cpus: Count | None = None
    memory_gib: Positive | None = None
    """The memory of one node. `cpus` is per node too."""
    mfu: Annotated[float, Range(at_least=0.0001, at_most=1)] | None = None
    priority: Priority | None = None
    retries: Index | None = None
    max_runs: Count | None = None
    map_workers: Annotated[int, Range(at_least=1, at_most=1000)] | None = None
    """The number of local processes, or of an array's tasks, that run maps and tokenizing."""
    stagger: NonNegative = 0.0
    """The seconds to wait between starting two jobs."""
    install: bool | None = None
    """Whether jobs install their packages. If not, nodes must see the launcher's environment."""
    shared_filesystem: bool | None = None
    s3: S3 | None = None

    def _check(self) -> None:
        if not all(map(_VARIABLE.fullmatch, self.secrets)):
            raise InputError("secrets takes names of variables, such as HF_TOKEN, never values.")
        for name in ("store", "packages"):
            if (path := getattr(self, name)) is not None:
                check_path(path, name)
        for name in self.ignored:
            if getattr(self, name) is not None:
                raise ignored_by(self.backend, name)
        for name, value in (self.env or {}).items():
            self._check_variable(name, value)
        self._check_hardware(self.device)

    def _check_variable(self, name: str, value: object) -> None:
        if not _VARIABLE.fullmatch(name):
            raise InputError(f"env has {brief(name)}. Use names such as NCCL_DEBUG, in capitals.")
        if name in NEVER_FORWARDED:
            raise InputError(f"env.{name} is set by the worker itself. Set accelerator instead.")
        if is_secret_name(name) or name in self.secrets:
            raise InputError(f"env.{name} is a secret. Remove it, and name it in secrets.")
        if isinstance(value, bool) or not isinstance(value, str | int) or "\0" in str(value):
            raise InputError(f"env.{name} must be text or a whole number, not {brief(value)}.")

    def _check_hardware(self, device: Accelerator | None) -> None:
        if device and device.platform == "tpu" and not self.has_tpus:
            raise InputError(
                f"{device.kind} is a TPU, which {self.backend} cannot ask for. Use Iris."
            )
        if device and device.nodes and self.nodes not in (None, device.nodes):
            raise InputError(
                f"A {device.kind} has {device.nodes} host(s), not {self.nodes}. Choose a slice "
                "with accelerator, not with nodes."
            )
        if self.device_memory_gib and not device:
            raise InputError("device_memory_gib needs an accelerator. A CPU node has memory_gib.")
        if not self.installs and not self.sees_local_files:
            raise InputError("install = false needs shared_filesystem = true.")

    @property
    def device(self) -> Accelerator | None:
        if self.accelerator is None:
            return None
        return Accelerator.parse(self.accelerator, self.device_memory_gib)

    @property
    def node_count(self) -> int:
        return self.nodes or (self.device and self.device.nodes) or 1

    @property
    def is_this_machine(self) -> bool:
        return False

    @property
    def installs(self) -> bool:
        return not self.is_this_machine if self.install is None else self.install

    @property
    def sees_local_files(self) -> bool:
        return self.is_this_machine if self.shared_filesystem is None else self.shared_filesystem

    @property
    def node_memory_gib(self) -> float | None:
        """The memory that a node gets, if that is known."""
        return self.memory_gib

    @property
    def node_disk_gib(self) -> float | None:
        return None

    @property
    def restarts(self) -> int:
        return 10 if self.retries is None else self.retries

    @property
    def image(self) -> str | None:
        """The container image that the back end starts on nodes that see the launcher's files."""
        return None

    @property
    def has_own_secrets(self) -> bool:
        """Whether jobs get secrets that the launcher does not have."""
        return False

    @property
    def local_paths(self) -> list[str]:
        """The settings that may name a file on the launcher's machine."""
        return ["store", "packages"]

    def capacity_problems(self) -> Iterator[str]:
        """Yield a message for each request that exceeds the profile's own limits."""
        if self.node_count > (self.max_nodes or self.node_count):
            yield (
                f"{self.name} allows at most {self.max_nodes} nodes, not {self.node_count}. "
                "Lower --nodes."
            )

    def resized(self, nodes: int, devices_per_node: int | None = None) -> Self:
        changes: dict[str, object] = {} if nodes == self.node_count else {"nodes": nodes}
        if (device := self.device) and devices_per_node not in (None, device.per_node):
            changes |= self._with_gpus(f"{device.kind}:{devices_per_node}")
        return self.override(changes)

    def for_function(self, asked: Resources, uses_a_model: bool = False) -> Self:
        """Return the profile for a function's job: one host, without the hardware for training.

        A function that uses a model gets what a run on one GPU would. A TPU slice cannot be cut
        down like that, so the function gets no TPU.
        """
        if self.is_this_machine:
            return self.resized(1)
        if uses_a_model and not asked.accelerator and not (self.device and self.device.nodes):
            sizes = {name: asked.get(name) for name in ("cpus", "memory_gib") if asked.get(name)}
            return self.resized(1, 1).override(sizes)
        return self.override(self._function(asked))

    def for_export(self, memory_gib: float) -> Self:
        """Return the profile for an export's job, which takes one CPU host."""
        cpus = self.cpus and min(self.cpus, _EXPORT_CPUS)
        return self.for_function(Resources(cpus=cpus, memory_gib=math.ceil(memory_gib)))

    def as_stored(self) -> Self:
        """Return the profile as it is written to the store, without its newer settings.

        Older pins share the store, and refuse a profile with a key that they do not know.
        """
        return self.replace(packages=None, map_workers=None)

    def _with_gpus(self, accelerator: str) -> dict[str, object]:
        return {"accelerator": accelerator}

    def _function(self, asked: Resources) -> dict[str, object]:
        memory_gib = self.memory_gib and min(self.memory_gib, _FUNCTION_GIB)
        return {
            "nodes": None,
            "accelerator": asked.accelerator,
            "device_memory_gib": self.device_memory_gib if asked.accelerator else None,
            "cpus": asked.cpus or (self.cpus and min(self.cpus, _FUNCTION_CPUS)),
            "memory_gib": asked.memory_gib or memory_gib,
        }


def ignored_by(backend: str, setting: str, others: str = "one that uses it") -> InputError:
    return InputError(
        f"{setting} would be ignored by the {backend} back end. Remove it, or set backend to "
        f"{others}."
    )


def check_client_version(version: str | None, setting: str) -> None:
    if version not in (None, "latest") and not re.fullmatch(r"\d[\w.+!]*", str(version), re.ASCII):
        raise InputError(f'{setting} must be one version, or "latest", not {brief(version)}.')

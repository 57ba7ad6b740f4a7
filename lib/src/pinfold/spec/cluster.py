"""A cluster profile: where runs go. None of it is in a run's id."""

import re
from typing import Annotated, Literal

from pinfold.spec.accelerators import Accelerator
from pinfold.spec.base import Spec
from pinfold.spec.data import check_path
from pinfold.spec.errors import InputError, brief
from pinfold.spec.kinds import Count, Index, NonNegative, Positive, Range
from pinfold.spec.schedulers import Iris, Modal, Slurm
from pinfold.spec.secrets import is_secret_name

BackendName = Literal["local", "iris", "slurm", "modal"]
Priority = Literal["batch", "interactive", "production"]
Nodes = Annotated[int, Range(at_least=1, at_most=4096)]
NEVER_FORWARDED = ("JAX_PLATFORMS", "JAX_PLATFORM_NAME")
"""A laptop's `JAX_PLATFORMS=cpu` would train on the CPUs of a node full of GPUs."""
_VARIABLE = re.compile("[A-Z_][A-Z0-9_]*")
_ONLY_FOR = {
    "iris": ("iris",),
    "slurm": ("slurm",),
    "modal": ("modal",),
    "priority": ("iris",),
    "accelerator": ("iris", "slurm", "modal"),
    "device_memory_gib": ("iris", "slurm", "modal"),
    "cpus": ("iris", "slurm", "modal"),
    "memory_gib": ("iris", "slurm", "modal"),
    "retries": ("iris", "slurm", "modal"),
    "install": ("iris", "slurm"),
    "shared_filesystem": ("iris", "slurm"),
}


class S3(Spec):
    section = "s3"

    endpoint: str | None = None
    node_endpoint: str | None = None
    """The same server, as a cluster's nodes reach it."""
    addressing: Literal["path", "virtual"] | None = None
    """Default: `path` with an endpoint, else `virtual`."""
    region: str | None = None

    def _check(self) -> None:
        for name in ("endpoint", "node_endpoint"):
            if (url := getattr(self, name)) is None:
                continue
            check_path(url, f"s3.{name}")
            if not re.fullmatch(r"https?://[^/\s]+/?", url):
                raise InputError(
                    f"s3.{name} must be a server's address with no bucket, such as "
                    f"https://cwobject.com, not {brief(url)}."
                )


class Cluster(Spec):
    name: str = "local"
    backend: BackendName = "local"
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
    """Of one node, like `cpus`."""
    mfu: Annotated[float, Range(at_least=0.0001, at_most=1)] | None = None
    priority: Priority | None = None
    retries: Index | None = None
    max_runs: Count | None = None
    stagger: NonNegative = 0.0
    """Seconds between two starts."""
    install: bool | None = None
    """False runs workers in the launcher's own environment, which nodes must be able to see."""
    shared_filesystem: bool | None = None
    s3: S3 | None = None
    iris: Iris | None = None
    slurm: Slurm | None = None
    modal: Modal | None = None

    def _check(self) -> None:
        if not all(map(_VARIABLE.fullmatch, self.secrets)):
            raise InputError("secrets takes names of variables, such as HF_TOKEN, never values.")
        for name in ("store", "packages"):
            if (path := getattr(self, name)) is not None:
                check_path(path, name)
        for name, backends in _ONLY_FOR.items():
            if getattr(self, name) is not None and self.backend not in backends:
                raise InputError(
                    f"{name} would be ignored by the {self.backend} back end. Remove it, or set "
                    f"backend to {' or '.join(backends)}."
                )
        for name, value in (self.env or {}).items():
            self._check_variable(name, value)
        self._check_backend(self.device)

    def _check_variable(self, name: str, value: object) -> None:
        if not _VARIABLE.fullmatch(name):
            raise InputError(f"env has {brief(name)}. Use names such as NCCL_DEBUG, in capitals.")
        if name in NEVER_FORWARDED:
            raise InputError(f"env.{name} is set by the worker itself. Set accelerator instead.")
        if is_secret_name(name) or name in self.secrets:
            raise InputError(f"env.{name} is a secret. Remove it, and name it in secrets.")
        if isinstance(value, bool) or not isinstance(value, str | int) or "\0" in str(value):
            raise InputError(f"env.{name} must be text or a whole number, not {brief(value)}.")

    def _check_backend(self, device: Accelerator | None) -> None:
        if self.backend == "iris" and self.iris is None:
            raise InputError("The iris back end needs [iris], with cluster, config or controller.")
        if device and self.is_this_machine:
            raise InputError("iris.local runs on this machine as it is. Remove accelerator.")
        if device and device.platform == "tpu" and self.backend != "iris":
            raise InputError(f"{device.kind} is a TPU, which only the iris back end can ask for.")
        if device and device.nodes and self.nodes not in (None, device.nodes):
            raise InputError(
                f"A {device.kind} has {device.nodes} host(s), not {self.nodes}. Choose a slice "
                "with accelerator, not with nodes."
            )
        if self.device_memory_gib and not device:
            raise InputError("device_memory_gib needs an accelerator. A CPU node has memory_gib.")
        gres = re.fullmatch(r"gpu(?::[\w-]+)?:(\d+)", self.get("slurm.gres") or "")
        if gres and int(gres[1]) != (device.per_node if device else 0):
            raise InputError(
                f"slurm.gres asks for {gres[1]} GPUs a node, but accelerator is "
                f"{self.accelerator or 'unset'}. Make them agree."
            )
        if self.backend == "modal" and device and device.per_node > 8:
            raise InputError("A Modal host has at most 8 GPUs. Ask for 8, and more nodes.")
        if not self.installs and not self.sees_local_files:
            raise InputError("install = false needs shared_filesystem = true.")
        if self.backend == "modal" and (self.retries or 0) > 10:
            raise InputError(f"Modal allows at most 10 retries, not {self.retries}.")
        if self.backend == "modal" and self.node_count > 1 and (not device or device.per_node < 8):
            raise InputError("Modal joins only whole hosts. Ask for 8 GPUs a node, or one node.")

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
        return self.backend == "local" or bool(self.iris and self.iris.local)

    @property
    def installs(self) -> bool:
        return not self.is_this_machine if self.install is None else self.install

    @property
    def sees_local_files(self) -> bool:
        usual = self.is_this_machine or self.backend == "slurm"
        return usual if self.shared_filesystem is None else self.shared_filesystem

    @property
    def restarts(self) -> int:
        return 10 if self.retries is None else self.retries

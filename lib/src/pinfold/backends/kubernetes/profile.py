"""A Kubernetes cluster's profile."""

import re
from typing import Annotated, ClassVar

from pinfold.spec.base import Spec
from pinfold.spec.cluster import Cluster, check_client_version
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Count, Positive, Range

_NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_KEY = r"[A-Za-z0-9][\w./-]*"
TOLERATION = re.compile(
    rf"({_KEY})(?:=([\w.-]+))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?", re.ASCII
)
VOLUME = re.compile(rf"({_NAME}|/[^:]*):(/[^:]*)(?::(ro|rw))?")
_NAMED_OBJECTS = ("namespace", "queue", "priority_class", "service_account")


class Kubernetes(Spec):
    section = "kubernetes"

    image: str
    context: str | None = None
    """A context of the user's kubeconfig. Default: the current one."""
    namespace: str | None = None
    secrets: tuple[str, ...] = ()
    """Names of the cluster's Secrets, whose keys become the pods' environment variables."""
    pull_secrets: tuple[str, ...] = ()
    queue: str | None = None
    """The name of a LocalQueue of Kueue."""
    priority_class: str | None = None
    service_account: str | None = None
    user: Count = 1000
    """The number of the user and of the group that pods run as."""
    tolerations: tuple[str, ...] = ()
    """The taints to tolerate, each as `KEY`, `KEY=VALUE` or either with `:EFFECT`."""
    node_selector: dict | None = None  # type: ignore[type-arg]
    gpu_node_selector: dict | None = None  # type: ignore[type-arg]
    """Further labels of the nodes for jobs with GPUs."""
    gpu_resources: dict | None = None  # type: ignore[type-arg]
    """Further resources of each pod with GPUs, such as its InfiniBand devices."""
    volumes: tuple[str, ...] = ()
    """What to mount, each as `CLAIM:/TARGET` or `/HOST_PATH:/TARGET`, with `:ro` to only read."""
    shared_memory_gib: Positive = 16.0
    disk_gib: Positive | None = None
    host_network: bool = False
    grace_seconds: Count = 300
    """How long an evicted pod has to save."""
    stuck_minutes: Positive = 10.0
    """How long to wait for a job that cannot start as things stand. An autoscaler may mend that."""
    queue_hours: Positive = 24.0
    """How long to wait for nodes or a quota that others are using. Kueue's queue has no limit."""
    keep_hours: Annotated[float, Range(above=0, at_most=8760)] = 24.0
    """How long a finished job and its output stay on the cluster."""
    version: str | None = None
    """The version of the client, `kubernetes`, or `latest`. Default: the one that was tested."""

    def _check(self) -> None:
        check_client_version(self.version, "kubernetes.version")
        if not re.fullmatch(r"\S+", self.image):
            raise InputError("kubernetes.image must name an image, such as python:3.12.")
        named = [(setting, getattr(self, setting)) for setting in _NAMED_OBJECTS]
        named += [("pull_secrets", name) for name in self.pull_secrets]
        for setting, name in named:
            if name is not None and not re.fullmatch(_NAME, name):
                raise InputError(
                    f"kubernetes.{setting} has {brief(name)}. A name in Kubernetes has lower-case "
                    "letters, digits, - and dots."
                )
        if not all(re.fullmatch(_NAME, name) for name in self.secrets):
            raise InputError(
                "kubernetes.secrets takes the names of Secrets, such as pinfold, and never the "
                "names or the values of variables."
            )
        self._check_lists()

    def _check_lists(self) -> None:
        for toleration in self.tolerations:
            if not TOLERATION.fullmatch(toleration):
                raise InputError(
                    f"kubernetes.tolerations has {brief(toleration)}. Write each as its taint is "
                    "written, such as nvidia.com/gpu or team=ml:NoSchedule."
                )
        for volume in self.volumes:
            if not VOLUME.fullmatch(volume):
                raise InputError(
                    f"kubernetes.volumes has {brief(volume)}. Write CLAIM:/TARGET or "
                    "/HOST_PATH:/TARGET, with :ro after it to only read."
                )
        for setting in ("node_selector", "gpu_node_selector", "gpu_resources"):
            for key, value in (getattr(self, setting) or {}).items():
                if type(value) not in (str, int):
                    raise InputError(
                        f"kubernetes.{setting}.{key} must be text or a whole number. Put a key "
                        'with dots in quotes, as in "nvidia.com/gpu.product".'
                    )


class KubernetesCluster(Cluster):
    sends_secrets: ClassVar[bool] = False

    backend: str = "kubernetes"
    kubernetes: Kubernetes | None = None

    def _check(self) -> None:
        if self.kubernetes is None:
            raise InputError("The kubernetes back end needs [kubernetes], with an image.")
        super()._check()

    @property
    def node_disk_gib(self) -> float | None:
        return self.kubernetes.disk_gib if self.kubernetes else None

    @property
    def image(self) -> str | None:
        return self.kubernetes.image if self.kubernetes else None

    @property
    def has_own_secrets(self) -> bool:
        return bool(
            self.kubernetes and (self.kubernetes.secrets or self.kubernetes.service_account)
        )

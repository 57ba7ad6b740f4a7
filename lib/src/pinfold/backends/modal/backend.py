"""Modal: one detached app for each job, with an image built from the lock."""

import re
import sys
from collections.abc import Iterator
from typing import Annotated, ClassVar

from pinfold.backends import JobState, SchedulerError
from pinfold.backends.bundle import LINKS, REQUIREMENTS, STANDALONE, UV_VERSION, Bundle
from pinfold.backends.clients import Client, on_disk
from pinfold.backends.scheduled import ScheduledBackend
from pinfold.spec.base import Spec
from pinfold.spec.cluster import Cluster, check_client_version
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Count, Range
from pinfold.store.documents import Document

TESTED_VERSION = "1.7.1"


class Modal(Spec):
    section = "modal"

    volume: str = "pinfold"
    """The name of the Modal volume that keeps compiled programs between containers."""
    secrets: tuple[str, ...] = ()
    """Names of secrets that are stored in Modal."""
    hours: Annotated[float, Range(above=0, at_most=24)] = 24.0
    margin: Count = 600
    """Seconds before `hours` at which a run checkpoints and goes on in a new container."""
    version: str | None = None
    """The version of Modal's client, or `latest`. Default: the one that was tested."""

    def _check(self) -> None:
        check_client_version(self.version, "modal.version")
        for name in (self.volume, *self.secrets):
            if not re.fullmatch(r"[\w.-]{1,63}", name, re.ASCII):
                raise InputError(f"A name in Modal has letters, digits and . _ -: {brief(name)}.")
        if self.margin >= self.hours * 3600:
            raise InputError("modal.margin, in seconds, must be shorter than modal.hours.")


class ModalCluster(Cluster):
    ignored: ClassVar[tuple[str, ...]] = ("priority", "install", "shared_filesystem")
    builds_images: ClassVar[bool] = True
    volume: ClassVar[str | None] = "/pinfold"

    backend: str = "modal"
    modal: Modal | None = None

    def _check(self) -> None:
        super()._check()
        gpus = self.device.per_node if self.device else 0
        if gpus > 8:
            raise InputError("A Modal host has at most 8 GPUs. Ask for 8, and more nodes.")
        if (self.retries or 0) > 10:
            raise InputError(f"Modal allows at most 10 retries, not {self.retries}.")
        if self.node_count > 1 and gpus < 8:
            raise InputError("Modal joins only whole hosts. Ask for 8 GPUs a node, or one node.")

    @property
    def has_own_secrets(self) -> bool:
        return bool(self.modal and self.modal.secrets)


class ModalBackend(ScheduledBackend[ModalCluster]):
    profile = ModalCluster

    def __init__(self, cluster: ModalCluster) -> None:
        super().__init__(cluster)
        self._modal = cluster.modal or Modal()
        version = self._modal.version or TESTED_VERSION
        requirement = "modal" if version == "latest" else f"modal=={version}"
        self._client = Client("modal", [requirement], STANDALONE / "modal_calls.py")

    def problems(self) -> Iterator[str]:
        try:
            if not self._client.call("has_token"):
                yield "Modal has no token. Run `uvx modal setup`."
        except SchedulerError as error:
            yield str(error)

    def request(self, bundle: Bundle) -> Document:
        cluster, device = self._cluster, self._cluster.device
        packages = bundle.packages
        index_option = " --no-index" if packages.is_complete_for("x86_64") else ""
        timeout = round(self._modal.hours * 3600)
        return {
            "app": bundle.name,
            "detach": True,
            "image": {
                "python": f"{sys.version_info.major}.{sys.version_info.minor}",
                "uv": UV_VERSION,
                "install": bundle.install_options + index_option,
                "requirements": REQUIREMENTS,
                "wheels": bundle.wheels,
                "links": LINKS if packages.page else None,
                "variables": packages.variables,
            },
            "arguments": bundle.arguments,
            "sent": [name for name in bundle.arguments if name in bundle.files],
            "gpu": device and f"{device.kind}:{device.per_node}",
            "nodes": cluster.node_count,
            "tasks": bundle.job.placement.tasks,
            "cpus": cluster.cpus,
            "memory_mib": cluster.memory_gib and round(cluster.memory_gib * 1024),
            "timeout": timeout,
            "handover_after": timeout - self._modal.margin,
            "retries": cluster.restarts,
            "volumes": {cluster.volume: self._modal.volume},
            "secrets": list(bundle.job.secrets),
            "stored_secrets": list(self._modal.secrets),
        }

    def submit(self, bundle: Bundle) -> Document:
        with on_disk(bundle.files) as folder:
            return dict(self._client.call("submit", self.request(bundle), folder))

    def poll(self, job: Document) -> JobState:
        return JobState(*self._client.call("poll", job["id"], job.get("tasks") or 1))

    def output(self, job: Document) -> str:
        return str(self._client.call("output", job["id"]))

    def cancel(self, job: Document) -> None:
        self._client.call("cancel", job["id"])

    def close(self) -> None:
        self._client.close()

"""Modal: one detached app for each job, with an image built from the lock."""

import sys
from collections.abc import Iterator

from pinfold.backends import JobState, SchedulerError
from pinfold.backends.bundle import LINKS, REQUIREMENTS, UV_VERSION, Bundle
from pinfold.backends.clients import Client, on_disk
from pinfold.spec.cluster import Cluster
from pinfold.spec.schedulers import VOLUME_PATH, Modal
from pinfold.store.documents import Document

TESTED_VERSION = "1.7.1"


class ModalBackend:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._modal = cluster.modal or Modal()
        version = self._modal.version or TESTED_VERSION
        self._client = Client("modal", ["modal" if version == "latest" else f"modal=={version}"])

    def problems(self) -> Iterator[str]:
        try:
            if not self._client.call("has_token"):
                yield "Modal has no token. Run `uvx modal setup`."
        except SchedulerError as error:
            yield str(error)

    def request(self, bundle: Bundle) -> Document:
        cluster, device = self._cluster, self._cluster.device
        packages = bundle.packages
        timeout = round(self._modal.hours * 3600)
        return {
            "app": bundle.name,
            "detach": True,
            "image": {
                "python": f"{sys.version_info.major}.{sys.version_info.minor}",
                "uv": UV_VERSION,
                "install": bundle.install_options + (" --no-index" if packages.is_complete else ""),
                "requirements": REQUIREMENTS,
                "wheel": bundle.wheel,
                "links": LINKS if packages.page else None,
                "variables": packages.variables,
            },
            "arguments": bundle.arguments,
            "sent": [name for name in bundle.arguments if name in bundle.files],
            "gpu": device and f"{device.kind}:{device.per_node}",
            "nodes": cluster.node_count,
            "cpus": cluster.cpus,
            "memory_mib": cluster.memory_gib and round(cluster.memory_gib * 1024),
            "timeout": timeout,
            "handover_after": timeout - self._modal.margin,
            "retries": cluster.restarts,
            "volumes": {VOLUME_PATH: self._modal.volume},
            "secrets": list(bundle.job.secrets),
            "stored_secrets": list(self._modal.secrets),
        }

    def submit(self, bundle: Bundle) -> Document:
        with on_disk(bundle.files) as folder:
            return dict(self._client.call("submit", self.request(bundle), folder))

    def poll(self, job: Document) -> JobState:
        return JobState(*self._client.call("poll", job["id"]))

    def output(self, job: Document) -> str:
        return str(self._client.call("output", job["id"]))

    def cancel(self, job: Document) -> None:
        self._client.call("cancel", job["id"])

    def close(self) -> None:
        self._client.close()

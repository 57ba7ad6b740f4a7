"""Kubernetes, through its own client and the user's kubeconfig. A job is one Indexed Job."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from pinfold.backends import JobState, SchedulerError
from pinfold.backends.bundle import Bundle
from pinfold.backends.clients import Client
from pinfold.backends.kubernetes import manifests
from pinfold.backends.kubernetes.obstacles import (
    fatal_fault,
    is_array,
    obstacles,
    pods_needed,
    seconds_of,
)
from pinfold.backends.kubernetes.profile import Kubernetes, KubernetesCluster
from pinfold.backends.scheduled import ScheduledBackend
from pinfold.spec.errors import list_choices
from pinfold.store.documents import Document

TESTED_VERSION = "36.0.3"
_OUTPUT_LINES, _OUTPUT_PODS = 2000, 32
_EXAMINED_PODS = 4
_HINTS = {
    401: " Log in to the cluster again.",
    403: " docs/kubernetes.md has the Role that a launcher needs.",
}


class _NotFoundError(SchedulerError):
    pass


class KubernetesBackend(ScheduledBackend[KubernetesCluster]):
    profile = KubernetesCluster

    def __init__(self, cluster: KubernetesCluster) -> None:
        super().__init__(cluster)
        self._settings = cast(Kubernetes, cluster.kubernetes)
        version = self._settings.version or TESTED_VERSION
        requirement = "kubernetes" if version == "latest" else f"kubernetes=={version}"
        self._client = Client("kubernetes", [requirement], Path(__file__).with_name("calls.py"))

    def problems(self) -> Iterator[str]:
        if failures := list(self._client.problems()):
            yield from failures
            return
        wanted = self._settings.context
        try:
            known = self._client.call("locate", wanted)["contexts"]
        except SchedulerError as error:
            yield f"{error} Set KUBECONFIG to the file with which `kubectl` reaches the cluster."
            return
        if wanted and wanted not in known:
            yield f"Your kubeconfig has no context {wanted}. {list_choices(wanted, known)}"

    def request(self, bundle: Bundle) -> Document:
        files = {manifests.POD_SCRIPT_NAME: manifests.POD_SCRIPT}
        return {"job": manifests.job_manifest(self._cluster, bundle), "files": files}

    def submit(self, bundle: Bundle) -> Document:
        manifest, here = (
            self.request(bundle)["job"],
            self._client.call("locate", self._settings.context),
        )
        # The current context may be another by the time that the job is looked for.
        job = {
            "id": manifest["metadata"]["name"],
            "context": here["context"],
            "namespace": self._settings.namespace or here["namespace"],
        }
        try:
            created = self._ask(job, "BatchV1Api", "create_namespaced_job", body=manifest)
            # A pod waits until they are there. They come second, so that they can name their owner.
            for files in manifests.config_maps(bundle, created["metadata"]["uid"]):
                self._ask(job, "CoreV1Api", "create_namespaced_config_map", body=files)
        except BaseException:  # The Job may be there even if no answer came.
            with contextlib.suppress(SchedulerError):
                self.cancel(job)
            raise
        return job

    def poll(self, job: Document) -> JobState:
        """Return a job's state. One that cannot go on is deleted, since it would wait for ever."""
        if not (found := self._read(job)):
            return JobState("forgotten", "Kubernetes no longer has the job.")
        conditions = found["status"].get("conditions", ())
        ends = {each["type"]: each for each in conditions if each["status"] == "True"}
        if "Complete" in ends:
            return JobState("succeeded")
        pods = self._pods(found, job)
        fault = fatal_fault(pods)
        if "Failed" in ends:
            return JobState("failed", fault or f"Kubernetes says: {ends['Failed']['message']}.")
        if deleted := found["metadata"].get("deletionTimestamp"):
            patience = self._settings.grace_seconds + 60 * self._settings.stuck_minutes
            if time.time() > seconds_of(deleted) + patience:
                return JobState("cancelled", "It was deleted, and a lost node still has its pod.")
            return JobState("running", "It is being deleted.")
        if found["spec"].get("suspend"):
            queue = found["metadata"].get("labels", {}).get(manifests.QUEUE_LABEL)
            return JobState("queued", f"It waits in Kueue's {queue}." if queue else "Suspended.")
        running = [pod for pod in pods if pod["status"]["phase"] == "Running"]
        staying = sum("deletionTimestamp" not in pod["metadata"] for pod in running)
        # One task of an array must not take the others with it.
        if fault and not (is_array(found) and found["status"].get("active")):
            return self._give_up(job, fault)
        if staying >= pods_needed(found):
            return JobState("running")
        waiting = obstacles(found, pods, self._events(found, pods, job), self._settings)
        obstacle = min(waiting, key=lambda each: each.gives_up_at, default=None)
        if obstacle and time.time() > obstacle.gives_up_at:
            return self._give_up(job, obstacle.text)
        # A Job is marked complete only a moment after its last pod has succeeded.
        has_begun = running or any(pod["status"]["phase"] == "Succeeded" for pod in pods)
        return JobState("running" if has_begun else "queued", obstacle.text if obstacle else "")

    def output(self, job: Document) -> str:
        found = self._read(job)
        # The last words of pods that we have ended would only hide the reason for it.
        if not found or "deletionTimestamp" in found["metadata"]:
            return ""
        pods = self._pods(found, job)
        pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True)
        pods.sort(key=lambda pod: pod["status"]["phase"] != "Failed")
        return "".join(self._log(job, pod["metadata"]["name"]) for pod in pods[:_OUTPUT_PODS])

    def cancel(self, job: Document) -> None:
        # In the foreground, the Job stays until its pods have ended.
        deleting = {"name": job["id"], "propagation_policy": "Foreground"}
        with contextlib.suppress(_NotFoundError):
            self._ask(job, "BatchV1Api", "delete_namespaced_job", **deleting)

    def close(self) -> None:
        self._client.close()

    def _give_up(self, job: Document, why: str) -> JobState:
        self.cancel(job)
        return JobState("failed", why)

    def _read(self, job: Document) -> Document | None:
        try:
            return self._ask(job, "BatchV1Api", "read_namespaced_job", name=job["id"])
        except _NotFoundError:
            return None

    def _pods(self, found: Document, job: Document) -> list[Document]:
        own = f"batch.kubernetes.io/controller-uid={found['metadata']['uid']}"
        return list(self._ask(job, "CoreV1Api", "list_namespaced_pod", label_selector=own)["items"])

    def _events(self, found: Document, pods: list[Document], job: Document) -> list[Document]:
        """Return the events of the Job, and of some pods that have a node and have yet to start."""
        starting = [
            p for p in pods if p["status"]["phase"] == "Pending" and "nodeName" in p["spec"]
        ]
        events: list[Document] = []
        for subject in (found, *starting[:_EXAMINED_PODS]):
            own = f"involvedObject.uid={subject['metadata']['uid']}"
            events += self._ask(job, "CoreV1Api", "list_namespaced_event", field_selector=own)[
                "items"
            ]
        return events

    def _log(self, job: Document, pod: str) -> str:
        wanted = {"name": pod, "container": manifests.CONTAINER, "tail_lines": _OUTPUT_LINES}
        try:
            return self._text(job, "CoreV1Api", "read_namespaced_pod_log", **wanted)
        except SchedulerError as error:  # It may not have started, or its node may be gone.
            return f"{pod} has no log. {error}\n"

    def _ask(self, job: Document, api: str, method: str, **arguments: Any) -> Document:
        return dict(json.loads(self._text(job, api, method, **arguments)))

    def _text(self, job: Document, api: str, method: str, **arguments: Any) -> str:
        arguments["namespace"] = job["namespace"]
        answer = self._client.call("request", job["context"], api, method, arguments)
        if 200 <= (status := answer["status"]) < 300:
            return str(answer["text"])
        message = f"Kubernetes: {str(answer['text'])[:600].rstrip('.')}.{_HINTS.get(status, '')}"
        raise _NotFoundError(message) if status == 404 else SchedulerError(message)

"""Why a job's pods do not run, each reason with its fix and with how long it is worth waiting."""

import datetime
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from pinfold.backends.kubernetes.manifests import CONTAINER, KILLED_EXIT_CODE
from pinfold.backends.kubernetes.profile import Kubernetes
from pinfold.store.documents import Document

_IMAGE_FAULTS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_CONTAINER_FAULTS = ("CreateContainerConfigError", "CreateContainerError")
_STARTING_FAULTS = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
# The scheduler's words when no node would do even if it were empty.
_NO_NODE_WOULD_DO = re.compile(
    r"preemption: 0/(\d+) nodes are available: \1 Preemption is not helpful"
    r"|no nodes available|persistentvolumeclaim \S+ not found"
)
_QUOTA = re.compile(r"exceeded quota: \S+, requested: (\S+), used: \S+, limited: (\S+)")
_QUANTITY = re.compile(r"([\d.]+)(m|[kKMGTP]i?)?")


class Obstacle(NamedTuple):
    text: str
    """The cause, and its fix."""
    gives_up_at: float
    """The time, in seconds since the epoch, after which the job is ended."""


def fatal_fault(pods: list[Document]) -> str | None:
    """Return why a pod has ended, if a new one would only end in the same way."""
    short_of_disk = [
        p for p in pods if "low on resource: ephemeral" in p["status"].get("message", "")
    ]
    for pod in pods:
        status, name = pod["status"], pod["metadata"]["name"]
        ended = _container_state(pod).get("terminated", {})
        if ended.get("reason") == "OOMKilled" and ended["exitCode"] == KILLED_EXIT_CODE:
            limits = pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
            at = f" at {limits['memory']}" if "memory" in limits else ""
            return (
                f"The pod {name} ran out of memory{at}. Raise memory_gib in the profile, or in a "
                "function's resources."
            )
        # One node's full disk may be a neighbour's doing.
        is_too_large = "exceed" in status.get("message", "") or pod in short_of_disk[2:]
        if status.get("reason") == "Evicted" and is_too_large:
            return (
                f"The pod {name} was evicted: {_sentence(status['message'])} Raise "
                "kubernetes.disk_gib, memory_gib or kubernetes.shared_memory_gib, as that says."
            )
    return None


def obstacles(
    job: Document, pods: list[Document], events: list[Document], settings: Kubernetes
) -> Iterator[Obstacle]:
    """Yield what keeps pods from being created or started."""
    patience, queueing = 60 * settings.stuck_minutes, 3600 * settings.queue_hours
    if refusal := _refusal(job, pods, events):
        began = _refused_since(_events_of(job, events))
        why = _sentence(refusal["message"].partition("forbidden: ")[2] or refusal["message"])
        if not (quota := _QUOTA.search(refusal["message"])):
            text = f"Kubernetes refuses its pods: {why} Change the profile to suit the namespace."
            yield Obstacle(text, began + patience)
        elif _could_fit(quota[1], quota[2], pods_needed(job)):
            text = f"Others are using its quota: {why} Lower max_runs, or ask for a higher quota."
            yield Obstacle(text, began + queueing)
        else:
            text = f"It is larger than its quota: {why} Ask for less, or for a higher quota."
            yield Obstacle(text, began + patience)
    for pod in pods:
        if (due := pod["metadata"].get("deletionTimestamp")) and time.time() > seconds_of(due):
            text = (
                f"Its pod does not end, so the node {pod['spec'].get('nodeName')} may be lost. "
                "Have that node mended or deleted, and launch again."
            )
            yield Obstacle(text, seconds_of(due) + patience)
        elif pod["status"]["phase"] == "Pending":
            yield from _of_pod(pod, events, patience, queueing)


def _of_pod(
    pod: Document, events: list[Document], patience: float, queueing: float
) -> Iterator[Obstacle]:
    created = seconds_of(pod["metadata"]["creationTimestamp"])
    for condition in pod["status"].get("conditions", ()):
        if condition.get("reason") != "Unschedulable":
            continue
        why = _sentence(condition["message"].partition(". ")[0])
        if _NO_NODE_WOULD_DO.search(condition["message"]):
            fix = "Hold the profile's resources, selectors, tolerations and volumes against them."
            # It may have queued for long, until the scheduler's answer changed a moment ago.
            changes = (
                seconds_of(each["time"]) for each in pod["metadata"].get("managedFields", ())
            )
            deadline = min(max(changes, default=created) + patience, created + queueing)
            yield Obstacle(f"None of the nodes can take its pod: {why} {fix}", deadline)
        else:
            text = f"The nodes are busy: {why} Wait, or ask for less."
            yield Obstacle(text, created + queueing)
    if not (waiting := _container_state(pod).get("waiting")):
        return
    # Not from the pod's start: a large image may take long to pull before it first fails.
    warnings = (event for event in _events_of(pod, events) if event["type"] == "Warning")
    of_container = [event for event in warnings if "fieldPath" in event["involvedObject"]]
    deadline = min(map(_first_time, of_container), default=time.time()) + patience
    why = waiting.get("message", "")
    if waiting["reason"] in _IMAGE_FAULTS:
        image = pod["spec"]["containers"][0]["image"]
        fix = "Check kubernetes.image, and kubernetes.pull_secrets if it is private."
        yield Obstacle(f"The image {image} cannot be pulled: {_sentence(why)} {fix}", deadline)
    elif waiting["reason"] in _CONTAINER_FAULTS:
        fix = "Create what it lacks, or take that out of the profile."
        yield Obstacle(f"Its container cannot be made: {_sentence(why)} {fix}", deadline)
    elif (event := _latest(events, pod)) and _keeps_failing(event):
        fix = "Check kubernetes.volumes, and the node."
        text = f"Its pod cannot start: {_sentence(event['message'])} {fix}"
        yield Obstacle(text, _first_time(event) + patience)


def _keeps_failing(event: Document) -> bool:
    # One failure is usual: a pod may look for its ConfigMaps a moment before they are there.
    return event["reason"] in _STARTING_FAULTS and (event.get("count") or 1) > 2


def _refusal(job: Document, pods: list[Document], events: list[Document]) -> Document | None:
    """Return the event that says why the job lacks some of its pods, if it does."""
    present = sum(pod["status"]["phase"] != "Failed" for pod in pods)
    event = _latest(events, job)
    is_refused = event and event["reason"] == "FailedCreate"
    return event if is_refused and present < job["spec"]["completions"] else None


def is_array(job: Document) -> bool:
    return "backoffLimitPerIndex" in job["spec"]


def pods_needed(job: Document) -> int:
    """Return how many of a job's pods must run at once: all of a gang, and one of an array."""
    return 1 if is_array(job) else int(job["spec"]["completions"])


def _could_fit(requested: str, limited: str, pods: int) -> bool:
    """Return whether so many pods fit an unused quota. Amounts come as `cpu=2,memory=8Gi`."""
    each, most = (
        dict(part.split("=") for part in text.split(",")) for text in (requested, limited)
    )
    return all(pods * _amount(each[name]) <= _amount(most[name]) for name in each)


def _amount(quantity: str) -> float:
    if not (match := _QUANTITY.fullmatch(quantity)):
        return float(quantity)
    number, unit = float(match[1]), match[2] or ""
    if unit in ("", "m"):
        return number / 1000 if unit else number
    return float(number * (1024 if unit.endswith("i") else 1000) ** " KMGTP".index(unit[0].upper()))


def _refused_since(events: list[Document]) -> float:
    """Return when a job's present run of refused pods began."""
    created = (seconds_of(e["lastTimestamp"]) for e in events if e["reason"] == "SuccessfulCreate")
    last_success = max(created, default=0.0)
    refusals = (e for e in events if e["reason"] == "FailedCreate")
    since = (_first_time(e) for e in refusals if seconds_of(e["lastTimestamp"]) >= last_success)
    return max(last_success, min(since))


def _events_of(subject: Document, events: list[Document]) -> list[Document]:
    return [e for e in events if e["involvedObject"].get("uid") == subject["metadata"]["uid"]]


def _first_time(event: Document) -> float:
    return seconds_of(event.get("firstTimestamp") or event["metadata"]["creationTimestamp"])


def _latest(events: list[Document], subject: Document) -> Document | None:
    own = _events_of(subject, events)
    # Times are in whole seconds, and within one a refusal comes after the pods that were let in.
    return max(own, key=lambda e: (e.get("lastTimestamp") or "", e["type"]), default=None)


def _container_state(pod: Document) -> Document:
    """Return the state of our container. A cluster may add others, such as a proxy."""
    statuses = pod["status"].get("containerStatuses", ())
    return next((dict(each["state"]) for each in statuses if each["name"] == CONTAINER), {})


def seconds_of(text: str) -> float:
    return datetime.datetime.fromisoformat(text).timestamp()


def _sentence(message: str) -> str:
    return f"{' '.join(message.split())[:300].rstrip('.')}."

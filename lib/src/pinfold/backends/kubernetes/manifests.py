"""What is created for a job: an Indexed Job, and the ConfigMaps that carry its files."""

import base64
import gzip
import hashlib
import io
import math
import re
import tarfile
from typing import cast

from pinfold.backends.bundle import JOB, START, Bundle
from pinfold.backends.kubernetes.profile import TOLERATION, VOLUME, Kubernetes, KubernetesCluster
from pinfold.spec.job import HOST_VARIABLE, INTERRUPTED_EXIT_CODE, RANK_VARIABLE
from pinfold.store.documents import Document

CONTAINER, POD_SCRIPT_NAME = "worker", "pod.sh"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"
KILLED_EXIT_CODE, _TERMINATED_EXIT_CODE = 137, 143
_FILES, _WORK = "/pinfold/files", "/pinfold/work"
_PART_BYTES = 10**6
"""A ConfigMap holds at most 1 MiB."""

# Kubernetes would replace each rank's pod by itself, after a pause that doubles with every pod that
# has failed. So the ranks that are not at fault keep their pods, and start again in them. They meet
# a new pod under a new password, which no rank of the attempt that is ending has.
POD_SCRIPT = f"""\
# As a container's first process, this would ignore a signal for which it has no handler.
trap 'is_told_to_end=1; kill -TERM ${{worker:-}} 2>/dev/null' TERM
ran_out_of_memory() {{
    grep -qs '^oom_kill [1-9]' /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control
}}
code={_TERMINATED_EXIT_CODE}
while [[ -z ${{is_told_to_end:-}} ]]; do
    bash {START} & worker=$!
    while wait $worker; code=$?; kill -0 $worker 2>/dev/null; do :; done
    (( code == {INTERRUPTED_EXIT_CODE} )) || break
    if ran_out_of_memory; then exit {KILLED_EXIT_CODE}; fi
    sleep 1
done
exit $code
"""


def name_of(bundle: Bundle) -> str:
    """Return the Job's name. It differs by launch, since a wiped store numbers its jobs anew."""
    return f"{bundle.name}-{hashlib.sha256(bundle.files[JOB]).hexdigest()[:6]}"


def job_manifest(cluster: KubernetesCluster, bundle: Bundle) -> Document:
    settings, tasks = cast(Kubernetes, cluster.kubernetes), bundle.job.placement.tasks
    labels = {"app.kubernetes.io/managed-by": "pinfold", "pinfold/id": bundle.job.id}
    pods = tasks or cluster.node_count
    spec: Document = {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        # Else a pod is replaced while it is still saving.
        "podReplacementPolicy": "Failed",
        "podFailurePolicy": {"rules": _failure_rules(is_array=bool(tasks))},
        "backoffLimitPerIndex" if tasks else "backoffLimit": cluster.restarts,
        "ttlSecondsAfterFinished": math.ceil(3600 * settings.keep_hours),
        "template": {"metadata": {"labels": labels}, "spec": _pod(cluster, settings, bundle)},
    }
    if pods > 1 and not tasks:
        # A rank that is evicted as the run ends would have nobody left to join.
        spec["successPolicy"] = {"rules": [{"succeededIndexes": "0"}]}
    if settings.queue:
        spec["suspend"], labels = True, labels | {QUEUE_LABEL: settings.queue}
    metadata = {"name": name_of(bundle), "namespace": settings.namespace, "labels": labels}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": _given(metadata), "spec": spec}


def config_maps(bundle: Bundle, job_uid: str) -> list[Document]:
    """Return the ConfigMaps with the job's files. They are deleted with the Job that owns them."""
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name_of(bundle), "uid": job_uid}
    return [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "ownerReferences": [owner]},
            "immutable": True,
            "binaryData": {name: base64.b64encode(part).decode()},
        }
        for name, part in _archive_parts(bundle).items()
    ]


def _archive_parts(bundle: Bundle) -> dict[str, bytes]:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in (bundle.files | {POD_SCRIPT_NAME: POD_SCRIPT.encode()}).items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    packed = gzip.compress(stream.getvalue(), mtime=0)
    return {
        f"{name_of(bundle)}-{number:03}": packed[start : start + _PART_BYTES]
        for number, start in enumerate(range(0, len(packed), _PART_BYTES))
    }


def _failure_rules(is_array: bool) -> list[Document]:
    """Return the rules by which a pod that fails is replaced, or ends its job.

    Interruptions are not counted here: the worker counts those that bring no new checkpoint.
    """
    signalled = [KILLED_EXIT_CODE, _TERMINATED_EXIT_CODE]
    return [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [INTERRUPTED_EXIT_CODE]}},
        {
            "action": "FailIndex" if is_array else "FailJob",
            "onExitCodes": {"operator": "NotIn", "values": signalled},
        },
    ]


def _pod(cluster: KubernetesCluster, settings: Kubernetes, bundle: Bundle) -> Document:
    volumes = _volumes(settings, bundle)
    labels = (settings.node_selector or {}) | (
        (cluster.device and settings.gpu_node_selector) or {}
    )
    container = {
        "name": CONTAINER,
        "image": settings.image,
        "workingDir": _WORK,
        "command": ["bash", "-ec", f"cat {_FILES}/* | tar -xzm; exec bash {POD_SCRIPT_NAME}"],
        "env": _variables(),
        "envFrom": [{"secretRef": {"name": name}} for name in settings.secrets],
        # With no requests, Kubernetes reserves the limits.
        "resources": _given({"limits": _resources(cluster, settings)}),
        "volumeMounts": [mount for _, mount in volumes],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return _given(
        {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": settings.grace_seconds,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "serviceAccountName": settings.service_account,
            "priorityClassName": settings.priority_class,
            "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
            "nodeSelector": {key: str(value) for key, value in labels.items()},
            "tolerations": list(map(_toleration, settings.tolerations)),
            "hostNetwork": settings.host_network or None,
            "dnsPolicy": "ClusterFirstWithHostNet" if settings.host_network else None,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": settings.user,
                "runAsGroup": settings.user,
                # A new claim belongs to root.
                "fsGroup": settings.user,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [_given(container)],
            "volumes": [volume for volume, _ in volumes],
        }
    )


def _variables() -> list[Document]:
    of_the_pod = {
        RANK_VARIABLE: f"metadata.annotations['{INDEX_ANNOTATION}']",
        HOST_VARIABLE: "status.podIP",
    }
    # The image need not know our user, and torch asks for a name.
    fixed = {"HOME": _WORK, "USER": "pinfold"}
    return [
        *({"name": n, "valueFrom": {"fieldRef": {"fieldPath": f}}} for n, f in of_the_pod.items()),
        *({"name": name, "value": value} for name, value in fixed.items()),
    ]


def _resources(cluster: KubernetesCluster, settings: Kubernetes) -> Document:
    wanted = {
        "cpu": cluster.cpus,
        "memory": cluster.memory_gib and _quantity(cluster.memory_gib),
        "ephemeral-storage": settings.disk_gib and _quantity(settings.disk_gib),
    }
    if device := cluster.device:
        wanted |= {"nvidia.com/gpu": device.per_node} | (settings.gpu_resources or {})
    return {name: str(amount) for name, amount in _given(wanted).items()}


def _volumes(settings: Kubernetes, bundle: Bundle) -> list[tuple[Document, Document]]:
    """Return each of the pod's volumes, with the container's mount of it."""
    parts = [{"configMap": {"name": name}} for name in _archive_parts(bundle)]
    in_memory = {"medium": "Memory", "sizeLimit": _quantity(settings.shared_memory_gib)}
    sources: dict[str, tuple[Document, str, bool]] = {
        "files": ({"projected": {"sources": parts}}, _FILES, True),
        "work": ({"emptyDir": {}}, _WORK, False),
        "shared-memory": ({"emptyDir": in_memory}, "/dev/shm", False),
    }
    for number, match in enumerate(filter(None, map(VOLUME.fullmatch, settings.volumes))):
        origin, target, mode = match.groups()
        source = (
            {"hostPath": {"path": origin, "type": "Directory"}}
            if origin.startswith("/")
            else {"persistentVolumeClaim": {"claimName": origin}}
        )
        sources[f"volume-{number}"] = (source, target, mode == "ro")
    return [
        ({"name": name, **source}, {"name": name, "mountPath": target, "readOnly": is_read_only})
        for name, (source, target, is_read_only) in sources.items()
    ]


def _toleration(text: str) -> Document:
    key, value, effect = cast(re.Match[str], TOLERATION.fullmatch(text)).groups()
    operator = "Equal" if value else "Exists"
    return _given({"key": key, "operator": operator, "value": value, "effect": effect})


def _quantity(gib: float) -> str:
    return f"{math.ceil(1024 * gib)}Mi"


def _given(fields: Document) -> Document:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}

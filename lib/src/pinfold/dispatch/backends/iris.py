"""Iris, through its own client. Every job is a root job, so no driver's end can take it along."""

import contextlib
import importlib.util
import logging
import os
import shlex
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pinfold.dispatch.backends import JobState, SchedulerError
from pinfold.dispatch.backends.iris_local import LocalCluster
from pinfold.dispatch.bundle import START, Bundle
from pinfold.preflight.hardware import GIB
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.spec.job import HOST_VARIABLE, RANK_VARIABLE
from pinfold.spec.schedulers import Iris
from pinfold.store.cache import cache_folder
from pinfold.store.documents import Document
from pinfold.store.location import Location
from pinfold.store.processes import is_running

_SEAT = (
    'cd "$IRIS_WORKDIR" && task="${IRIS_TASK_ID##*/}" && '
    f'export {RANK_VARIABLE}="${{task%%:*}}" {HOST_VARIABLE}="$IRIS_ADVERTISE_HOST" || exit 1\n'
)
_ALONE = f"exec bash {START}"
# Iris restarts a gang when it sees one task preempted, but fails it if another exits before that.
# So a rank that ends through no fault of the run waits to be restarted, unless it was told to go.
IN_A_GANG = f"""\
bash {START} & worker=$!
trap 'told=1; kill -TERM $worker 2>/dev/null' TERM
while wait $worker; code=$?; kill -0 $worker 2>/dev/null; do :; done
if [[ $code -gt 1 && -z ${{told:-}} ]]; then sleep 180 & wait $!; fi
exit $code
"""
_OUTPUT_LINES = 2000


class IrisBackend:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._iris = cluster.iris or Iris(local=True)
        self._local: LocalCluster | None = None
        self._clients: dict[str | None, Any] = {}
        self._resources = contextlib.ExitStack()

    def problems(self) -> Iterator[str]:
        if not importlib.util.find_spec("finelog_server" if self._iris.local else "iris"):
            yield "Iris is not installed. Depend on pinfold[iris], and run `uv run pinfold lock`."
        if missing := [tool for tool in self._iris.tools if not shutil.which(tool)]:
            yield f"Reaching this cluster needs {', '.join(missing)} on the PATH. Install it."
        if self._iris.config and not os.path.isfile(self._iris.config):
            yield f"iris.config {self._iris.config} does not exist. Fix the path."

    def request(self, bundle: Bundle) -> Document:
        cluster, device = self._cluster, self._cluster.device
        is_gang = device and cluster.node_count > 1
        # A local cluster's own logs would end with it.
        output = str(cache_folder("jobs") / f"{bundle.name}.log") if self._iris.local else None
        keep = f"exec >>{shlex.quote(output)} 2>&1\n" if output else ""
        return {
            "name": bundle.name,
            "output": output,
            "command": ["bash", "-c", keep + _SEAT + (IN_A_GANG if is_gang else _ALONE)],
            "replicas": cluster.node_count,
            "device": device and [device.platform, device.kind, device.per_node],
            "cpus": cluster.cpus or 1,
            "memory_gib": cluster.memory_gib or 4,
            "disk_gib": self._iris.disk_gib or 10,
            "image": self._iris.image,
            "region": self._iris.region,
            "priority": cluster.priority or "batch",
            "max_retries_preemption": cluster.restarts,
            "secrets": list(bundle.job.secrets),
        }

    def submit(self, bundle: Bundle) -> Document:
        if self._iris.local and self._local is None:
            self._local = self._resources.enter_context(LocalCluster(self._cluster.node_count))
        request, job = self.request(bundle), {}
        if self._local:
            Location.parse(request["output"]).write(b"")
            job = {"local": self._local.address | {"output": request["output"]}}
        with self._connected(job) as client:
            _ask(client, "/pinfold/is-anyone-there")
            job_id = client.submit(**_arguments(request, bundle)).job_id.to_wire()
        return job | {"id": job_id, "priority": _band(client, job_id)}

    def poll(self, job: Document) -> JobState:
        try:
            if "local" not in job or is_running(job["local"]):
                return self._poll(job)
        except SchedulerError as error:
            if "local" not in job or "refused" not in str(error):
                raise
        return JobState("forgotten", "Its local Iris cluster has ended.")

    def _poll(self, job: Document) -> JobState:
        with self._connected(job) as client:
            from iris.client.workload_codec import job_status_from_proto

            if (answer := _ask(client, job["id"])) is None:
                return JobState("forgotten", "Iris no longer knows the job.")
            status = job_status_from_proto(answer.job)
        if status.state in ("pending", "building", "unspecified"):
            return JobState("queued", status.pending_reason)
        if status.state in ("running", "succeeded"):
            return JobState(status.state.value)
        detail = f"Iris says {status.state.value}: {' '.join(status.error_message.split())[:300]}"
        return JobState("cancelled" if status.state == "killed" else "failed", detail)

    def output(self, job: Document) -> str:
        if "local" in job:
            file = Location.parse(job["local"]["output"])
            return file.read().decode(errors="replace") if file.exists() else ""
        with self._connected(job) as client:
            if _ask(client, job["id"]) is None:
                return ""
            entries = client.job(_name(job)).logs(max_lines=_OUTPUT_LINES, tail=True)
        return "".join(entry.data.rstrip("\n") + "\n" for entry in entries)

    def cancel(self, job: Document) -> None:
        with self._connected(job) as client:
            client.cancel_job(_name(job))

    def close(self) -> None:
        self._resources.close()

    @contextlib.contextmanager
    def _connected(self, job: Document) -> Iterator[Any]:
        # Inside an Iris job, the client would make ours its child: killed with it, in its region.
        os.environ.pop("IRIS_TASK_ID", None)
        # It logs each retry with a traceback; what matters reaches us as an error.
        for name in ("iris", "rigging", "finelog"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        url = job["local"]["url"] if "local" in job else self._iris.controller
        try:
            if url not in self._clients:
                self._clients[url] = self._resources.enter_context(self._open(url))
            yield self._clients[url]
        except PinfoldError:
            raise
        except Exception as error:  # The client has no one kind of error.
            raise SchedulerError(f"Iris: {describe_error(error)}") from error

    def _open(self, url: str | None) -> Any:
        from iris.cli.connect import open_iris_client

        config = Path(self._iris.config) if self._iris.config else None
        return open_iris_client(
            cluster_name=self._iris.cluster, config_file=config, controller_url=url, workspace=None
        )


def _arguments(request: Document, bundle: Bundle) -> dict[str, Any]:
    from iris.cluster import types
    from iris.cluster.constraints import region_constraint
    from iris.cluster.platforms.k8s.coreweave_topology import gpu_gang_coscheduling_level
    from iris.rpc import job_pb2
    from rigging.provenance import LAUNCH_PROVENANCE_ENV
    from rigging.secrets import SecretBehavior

    device = together = None
    if request["device"]:
        platform, kind, count = request["device"]
        device = (types.gpu_device if platform == "gpu" else types.tpu_device)(kind, count)
        if (replicas := request["replicas"]) > 1:
            is_gpu = platform == "gpu"
            level = gpu_gang_coscheduling_level(kind, count, replicas) if is_gpu else "tpu-name"
            together = types.CoschedulingConfig(group_by=level)
    return {
        "name": request["name"],
        # Iris's own bundle drops some folders and files in silence.
        "entrypoint": types.Entrypoint(command=request["command"], workdir_files=bundle.files),
        "resources": types.ResourceSpec(
            cpu=request["cpus"],
            memory=int(request["memory_gib"] * GIB),
            disk=int(request["disk_gib"] * GIB),
            device=device,
        ),
        "environment": types.EnvironmentSpec(
            setup_scripts=[],
            secrets={name: os.environ[name] for name in request["secrets"]},
            secret_behavior=SecretBehavior.ISOLATE,
            # It would send our command line and git remote, which may hold a token.
            env_vars={LAUNCH_PROVENANCE_ENV: None, "HF_DATASETS_TRUST_REMOTE_CODE": None},
        ),
        "constraints": [region_constraint([request["region"]])] if request["region"] else [],
        "coscheduling": together,
        "replicas": request["replicas"],
        "task_image": request["image"],
        "max_retries_preemption": request["max_retries_preemption"],
        "priority_band": job_pb2.PriorityBand.Value(f"PRIORITY_BAND_{request['priority'].upper()}"),
    }


def _band(client: Any, job_id: str) -> str | None:
    """None if the controller will not say: the job is in, and must not be taken for refused."""
    from iris.rpc import job_pb2

    for _ in range(3):
        with contextlib.suppress(Exception):
            band = _ask(client, job_id).request.priority_band
            return str(job_pb2.PriorityBand.Name(band)).removeprefix("PRIORITY_BAND_").lower()
        time.sleep(2)
    return None


def _ask(client: Any, job_id: str) -> Any:
    """The controller's own answer, or None for a job that it does not know.

    The typed status has no band. And the client's calls retry for half an hour when nobody answers,
    so this goes before each of them.
    """
    from connectrpc.code import Code
    from connectrpc.errors import ConnectError
    from iris.rpc import controller_pb2

    question = controller_pb2.Controller.GetJobStatusRequest(job_id=job_id)
    try:
        return client._cluster_client._client.get_job_status(question)
    except ConnectError as error:
        if error.code == Code.NOT_FOUND:
            return None
        raise


def _name(job: Document) -> Any:
    from iris.cluster.types import JobName

    return JobName.from_wire(job["id"])

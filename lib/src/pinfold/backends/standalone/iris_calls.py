"""The Iris back end's calls on Iris's own client. `where` holds the arguments that open it."""

import contextlib
import logging
import os
import time
from pathlib import Path
from typing import Any

Json = dict[str, Any]
_GIB = 2**30
_OUTPUT_LINES = 2000


class Calls:
    def __init__(self, resources: contextlib.ExitStack) -> None:
        self._resources = resources
        self._clients: dict[str, Any] = {}
        # Inside an Iris job, the client would make ours its child: killed with it, in its region.
        os.environ.pop("IRIS_TASK_ID", None)
        # It logs each retry with a traceback; what matters reaches us as an error.
        for name in ("iris", "rigging", "finelog"):
            logging.getLogger(name).setLevel(logging.CRITICAL)

    def submit(self, where: Json, request: Json, folder: str) -> Json:
        client = self._client(where)
        ask(client, "/pinfold/is-anyone-there")
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        job_id = client.submit(**_arguments(request, files)).job_id.to_wire()
        return {"id": job_id, "priority": _band(client, job_id)}

    def status(self, where: Json, job_id: str) -> Json | None:
        from iris.client.workload_codec import job_status_from_proto

        if (answer := ask(self._client(where), job_id)) is None:
            return None
        status = job_status_from_proto(answer.job)
        return {
            "state": status.state.value,
            "pending_reason": status.pending_reason,
            "error": status.error_message,
        }

    def output(self, where: Json, job_id: str) -> str:
        client = self._client(where)
        if ask(client, job_id) is None:
            return ""
        entries = client.job(_name(job_id)).logs(max_lines=_OUTPUT_LINES, tail=True)
        return "".join(entry.data.rstrip("\n") + "\n" for entry in entries)

    def cancel(self, where: Json, job_id: str) -> None:
        self._client(where).cancel_job(_name(job_id))

    def _client(self, where: Json) -> Any:
        from iris.cli.connect import open_iris_client

        if (key := str(where)) not in self._clients:
            opened = open_iris_client(
                cluster_name=where["cluster"],
                config_file=where["config"] and Path(where["config"]),
                controller_url=where["controller"],
                workspace=None,
            )
            self._clients[key] = self._resources.enter_context(opened)
        return self._clients[key]


def _arguments(request: Json, files: dict[str, bytes]) -> Json:
    from iris.cluster import types
    from iris.cluster.constraints import region_constraint
    from iris.cluster.platforms.k8s.coreweave_topology import gpu_gang_coscheduling_level
    from iris.rpc import job_pb2
    from rigging.provenance import LAUNCH_PROVENANCE_ENV
    from rigging.secrets import SecretBehavior

    device = coscheduling = None
    if request["device"]:
        platform, kind, count = request["device"]
        device = (types.gpu_device if platform == "gpu" else types.tpu_device)(kind, count)
        if (replicas := request["replicas"]) > 1 and not request["is_array"]:
            is_gpu = platform == "gpu"
            level = gpu_gang_coscheduling_level(kind, count, replicas) if is_gpu else "tpu-name"
            coscheduling = types.CoschedulingConfig(group_by=level)
    return {
        "name": request["name"],
        # Iris's own bundle drops some folders and files in silence.
        "entrypoint": types.Entrypoint(command=request["command"], workdir_files=files),
        "resources": types.ResourceSpec(
            cpu=request["cpus"],
            memory=int(request["memory_gib"] * _GIB),
            disk=int(request["disk_gib"] * _GIB),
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
        "coscheduling": coscheduling,
        "replicas": request["replicas"],
        "task_image": request["image"],
        "max_retries_preemption": request["max_retries_preemption"],
        "max_retries_failure": request["max_retries_failure"],
        "max_task_failures": request["max_retries_failure"] * request["replicas"],
        "priority_band": job_pb2.PriorityBand.Value(f"PRIORITY_BAND_{request['priority'].upper()}"),
    }


def _band(client: Any, job_id: str) -> str | None:
    """Return the job's priority band, or None if the controller will not say.

    The job has been accepted, so an error here must not pass for a refusal.
    """
    from iris.rpc import job_pb2

    for _ in range(3):
        with contextlib.suppress(Exception):
            band = ask(client, job_id).request.priority_band
            return str(job_pb2.PriorityBand.Name(band)).removeprefix("PRIORITY_BAND_").lower()
        time.sleep(2)
    return None


def ask(client: Any, job_id: str) -> Any:
    """Return the controller's raw status of a job, or None for a job that it does not know.

    The typed status has no priority band. The client's own calls retry for half an hour when nobody
    answers, so this goes before each of them.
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


def _name(job_id: str) -> Any:
    from iris.cluster.types import JobName

    return JobName.from_wire(job_id)

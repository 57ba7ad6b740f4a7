"""Modal: one detached app for each job, with an image built from the lock."""

import contextlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pinfold.dispatch.backends import JobState, SchedulerError
from pinfold.dispatch.backends.modal_node import run_node
from pinfold.dispatch.bundle import JOB, REQUIREMENTS, UV_VERSION, Bundle
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import describe_error
from pinfold.spec.schedulers import VOLUME_PATH, Modal
from pinfold.store.documents import Document

_OUTPUT_ENTRIES = 2000


class ModalBackend:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._modal = cluster.modal or Modal()

    def problems(self) -> Iterator[str]:
        if not importlib.util.find_spec("modal"):
            yield "Modal is not installed. Depend on pinfold[modal], and run `uv run pinfold lock`."
            return
        from modal.config import config

        if not (config.get("token_id") and config.get("token_secret")):
            yield "Modal has no token. Run `uv run modal setup`."

    def request(self, bundle: Bundle) -> Document:
        cluster, device = self._cluster, self._cluster.device
        timeout = round(self._modal.hours * 3600)
        return {
            "app": bundle.name,
            "detach": True,
            "image": {
                "python": f"{sys.version_info.major}.{sys.version_info.minor}",
                "uv": UV_VERSION,
                "install": bundle.install_options,
            },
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
        request = self.request(bundle)
        with _client() as modal, tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
            for name, content in bundle.files.items():
                Path(scratch, name).write_bytes(content)
            app = modal.App(request["app"], include_source=False)
            function = _function(modal, app, request, _image(modal, request, bundle, Path(scratch)))
            # In a plain `app.run()`, the call would be cancelled at the end of this block.
            with app.run(detach=request["detach"]):
                call = function.spawn(bundle.files[JOB].decode(), request["handover_after"])
                return {"id": call.object_id, "app": app.app_id}

    def poll(self, job: Document) -> JobState:
        with _client() as modal:
            errors = modal.exception
            try:
                code = modal.FunctionCall.from_id(job["id"]).get(timeout=0)
            except TimeoutError:  # The builtin one: no result yet. Modal does not say if it queues.
                return JobState("running")
            except (errors.OutputExpiredError, errors.NotFoundError):
                return JobState("forgotten", "Modal no longer knows the call.")
            except (errors.RemoteError, errors.FunctionCallError) as error:
                is_cancelled = "cancel" in str(error).lower()
                return JobState("cancelled" if is_cancelled else "failed", f"Modal says: {error}")
            except Exception as error:
                # `get` also raises whatever the container did, once its retries are used up.
                sources = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
                unanswered = errors.ConnectionError | errors.ClientClosed | ConnectionError
                if "grpclib" in sources or isinstance(error, unanswered):
                    raise
                return JobState("failed", f"Modal gave up: {describe_error(error)}")
        return JobState("failed", f"It exited with code {code}.") if code else JobState("succeeded")

    def output(self, job: Document) -> str:
        with _client() as modal:
            entries = modal.FunctionCall.from_id(job["id"]).logs.tail(_OUTPUT_ENTRIES)
            return "".join(entry.message for entry in entries)

    def cancel(self, job: Document) -> None:
        with _client() as modal:
            modal.FunctionCall.from_id(job["id"]).cancel(terminate_containers=True)

    def close(self) -> None:
        pass


def _image(modal: Any, request: Document, bundle: Bundle, folder: Path) -> Any:
    """The lock first, so that a new harness builds only the last layer again."""
    settings, wheel = request["image"], f"/opt/{bundle.wheel}"
    return (
        modal.Image.debian_slim(python_version=settings["python"])
        .uv_pip_install(
            requirements=[str(folder / REQUIREMENTS)],
            extra_options=settings["install"],
            uv_version=settings["uv"],
        )
        .add_local_file(folder / bundle.wheel, wheel, copy=True)
        .uv_pip_install(wheel, extra_options="--no-deps", uv_version=settings["uv"])
    )


def _function(modal: Any, app: Any, request: Document, image: Any) -> Any:
    """By name, from the installed wheel: no code is pickled."""
    secrets = [modal.Secret.from_name(name) for name in request["stored_secrets"]]
    if request["secrets"]:
        secrets.append(modal.Secret.from_dict({n: os.environ[n] for n in request["secrets"]}))
    nodes = request["nodes"]
    return app.function(
        image=image,
        gpu=request["gpu"],
        cpu=request["cpus"],
        memory=request["memory_mib"],
        timeout=request["timeout"],
        retries=modal.Retries(max_retries=request["retries"], initial_delay=0.0),
        single_use_containers=True,
        secrets=secrets,
        volumes={
            path: modal.Volume.from_name(name, create_if_missing=True)
            for path, name in request["volumes"].items()
        },
    )(modal.clustered(size=nodes, rdma=True)(run_node) if nodes > 1 else run_node)


@contextlib.contextmanager
def _client() -> Iterator[Any]:
    try:
        import modal

        yield modal
    except Exception as error:  # The client has no one kind of error.
        raise SchedulerError(f"Modal: {describe_error(error)}") from error

"""What the Modal back end asks of Modal's own client."""

import contextlib
import importlib
import os
from pathlib import Path
from typing import Any

Json = dict[str, Any]
_NODE = "pinfold_modal_node"
_OUTPUT_ENTRIES = 2000


class Calls:
    def __init__(self, resources: contextlib.ExitStack) -> None:
        self._modal = importlib.import_module("modal")

    def has_token(self) -> bool:
        config = importlib.import_module("modal.config").config
        return bool(config.get("token_id") and config.get("token_secret"))

    def submit(self, request: Json, folder: str) -> Json:
        modal = self._modal
        app = modal.App(request["app"], include_source=False)
        function = _function(modal, app, request, _image(modal, request, Path(folder)))
        texts = {name: Path(folder, name).read_text("utf-8") for name in request["sent"]}
        arguments = (texts, request["handover_after"], request["arguments"], request["nodes"])
        # In a plain `app.run()`, the call would be cancelled at the end of this block.
        with app.run(detach=request["detach"]):
            if not (tasks := request["tasks"]):
                return {"id": function.spawn(*arguments).object_id, "app": app.app_id}
            # `spawn_map` returns nothing to poll, and `map` needs its caller to stay.
            call = function.experimental_spawn_map(
                *([argument] * tasks for argument in arguments), range(tasks)
            )
            return {"id": call.object_id, "app": app.app_id, "tasks": tasks}

    def poll(self, call_id: str, inputs: int) -> tuple[str, str]:
        """Return the job's state and a detail. A map is running while any of its inputs is."""
        worst = ("succeeded", "")
        for index in range(inputs):
            if (state := self._poll_input(call_id, index))[0] == "running":
                return state
            worst = state if worst[0] == "succeeded" else worst
        return worst

    def _poll_input(self, call_id: str, index: int) -> tuple[str, str]:
        errors = self._modal.exception
        try:
            code = self._modal.FunctionCall.from_id(call_id).get(timeout=0, index=index)
        except TimeoutError:  # The builtin one: no result yet. Modal does not say if it queues.
            return "running", ""
        except (errors.OutputExpiredError, errors.NotFoundError):
            return "forgotten", "Modal no longer knows the call."
        except (errors.RemoteError, errors.FunctionCallError) as error:
            is_cancelled = "cancel" in str(error).lower()
            return "cancelled" if is_cancelled else "failed", f"Modal says: {error}"
        except Exception as error:
            # `get` also raises whatever the container did, once its retries are used up.
            sources = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
            unanswered = errors.ConnectionError | errors.ClientClosed | ConnectionError
            if "grpclib" in sources or isinstance(error, unanswered):
                raise
            return "failed", f"Modal gave up: {type(error).__name__}: {str(error)[:400]}"
        return ("failed", f"It exited with code {code}.") if code else ("succeeded", "")

    def output(self, call_id: str) -> str:
        entries = self._modal.FunctionCall.from_id(call_id).logs.tail(_OUTPUT_ENTRIES)
        return "".join(entry.message for entry in entries)

    def cancel(self, call_id: str) -> None:
        self._modal.FunctionCall.from_id(call_id).cancel(terminate_containers=True)


def _image(modal: Any, request: Json, folder: Path) -> Any:
    """Return the job's image. The lock goes first, so a new harness rebuilds only later layers."""
    settings = request["image"]
    image, cached = modal.Image.debian_slim(python_version=settings["python"]), {}
    if links := settings["links"]:
        image = image.add_local_file(folder / links, f"/opt/{links}", copy=True)
        cached = {
            "find_links": f"/opt/{links}",
            "env": settings["variables"],
            "secrets": _secrets(modal, request),
        }
    image = image.uv_pip_install(
        requirements=[str(folder / settings["requirements"])],
        extra_options=settings["install"],
        uv_version=settings["uv"],
        **cached,
    )
    for name in settings["wheels"]:
        image = image.add_local_file(folder / name, f"/opt/{name}", copy=True).uv_pip_install(
            f"/opt/{name}", extra_options="--no-deps", uv_version=settings["uv"]
        )
    return image.add_local_file(Path(__file__).with_name(f"{_NODE}.py"), f"/root/{_NODE}.py")


def _secrets(modal: Any, request: Json) -> list[Any]:
    secrets = [modal.Secret.from_name(name) for name in request["stored_secrets"]]
    if request["secrets"]:
        secrets.append(modal.Secret.from_dict({n: os.environ[n] for n in request["secrets"]}))
    return secrets


def _function(modal: Any, app: Any, request: Json, image: Any) -> Any:
    """Return the job's Modal function. It is named from a file in the image: nothing is pickled."""
    nodes, run_node = request["nodes"], importlib.import_module(_NODE).run_node
    return app.function(
        image=image,
        gpu=request["gpu"],
        cpu=request["cpus"],
        memory=request["memory_mib"],
        timeout=request["timeout"],
        retries=modal.Retries(max_retries=request["retries"], initial_delay=0.0),
        single_use_containers=True,
        secrets=_secrets(modal, request),
        volumes={
            path: modal.Volume.from_name(name, create_if_missing=True)
            for path, name in request["volumes"].items()
        },
    )(modal.clustered(size=nodes, rdma=True)(run_node) if nodes > 1 else run_node)

"""Iris, through its own client. Every job is a root job, so no driver's end can take it along."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Iterator

from pinfold.backends import JobState, SchedulerError
from pinfold.backends.bundle import STANDALONE, START, Bundle
from pinfold.backends.clients import Client, on_disk
from pinfold.backends.iris.local_cluster import LocalCluster
from pinfold.backends.iris.profile import Iris, IrisCluster
from pinfold.backends.scheduled import ScheduledBackend
from pinfold.spec.job import HOST_VARIABLE, RANK_VARIABLE
from pinfold.store.cache import cache_folder
from pinfold.store.documents import Document
from pinfold.store.location import Location
from pinfold.store.processes import is_running

_EXPORT_RANK = (
    'cd "$IRIS_WORKDIR" && task="${IRIS_TASK_ID##*/}" && '
    f'export {RANK_VARIABLE}="${{task%%:*}}" {HOST_VARIABLE}="$IRIS_ADVERTISE_HOST" || exit 1\n'
)
_ALONE = f"exec bash {START}"
_HOLD_PIPES = "exec 8>&1 9>&2\n"
"""Keeps Iris's pipes open. Its process runtime would poll a closed one in a busy loop."""
# Iris restarts a gang when it sees one task preempted, but fails it if another exits before that.
# So a rank that ends through no fault of the run waits to be restarted, unless it was told to go.
IN_A_GANG = f"""\
bash {START} & worker=$!
trap 'told=1; kill -TERM $worker 2>/dev/null' TERM
while wait $worker; code=$?; kill -0 $worker 2>/dev/null; do :; done
if [[ $code -gt 1 && -z ${{told:-}} ]]; then sleep 180 8>&- 9>&- & wait $!; fi
exit $code
"""
_MOST_TASK_RETRIES = 3
_PREEMPTIONS = 1000
"""The most preemptions of a job that counts its own retries. This is Iris's default."""
TESTED_VERSION = "0.2.227.dev40316220070"
_FINELOG = "0.2.71.dev40003900277"
_TOO_OLD = ' Set iris.version in the profile to the cluster\'s version, or to "latest".'


class IrisBackend(ScheduledBackend[IrisCluster]):
    profile = IrisCluster

    def __init__(self, cluster: IrisCluster) -> None:
        super().__init__(cluster)
        self._iris = cluster.iris or Iris(local=True)
        self._local: LocalCluster | None = None
        self._client = iris_client(self._iris.version or TESTED_VERSION)
        self._resources = contextlib.ExitStack()
        self._resources.callback(self._client.close)

    def problems(self) -> Iterator[str]:
        yield from self._client.problems()
        if missing := [tool for tool in self._iris.tools if not shutil.which(tool)]:
            yield f"Reaching this cluster needs {', '.join(missing)} on the PATH. Install it."
        if self._iris.config and not os.path.isfile(self._iris.config):
            yield f"iris.config {self._iris.config} does not exist. Fix the path."

    def request(self, bundle: Bundle) -> Document:
        cluster, device = self._cluster, self._cluster.device
        is_gang, tasks = device and cluster.node_count > 1, bundle.job.placement.tasks
        counts_retries = bundle.job.steps and not bundle.job.launcher
        # A local cluster's own logs would end with it.
        output = str(cache_folder("jobs") / f"{bundle.name}.log") if self._iris.local else None
        keep = f"{_HOLD_PIPES}exec >>{shlex.quote(output)} 2>&1\n" if output else ""
        return {
            "name": bundle.name,
            "output": output,
            "command": ["bash", "-c", keep + _EXPORT_RANK + (IN_A_GANG if is_gang else _ALONE)],
            "replicas": tasks or cluster.node_count,
            # A task of an array whose process is killed has failed, in Iris's terms.
            "max_retries_failure": min(cluster.restarts, _MOST_TASK_RETRIES) if tasks else 0,
            "is_array": bool(tasks),
            "device": device and [device.platform, device.kind, device.per_node],
            "cpus": cluster.cpus or 1,
            "memory_gib": cluster.node_memory_gib,
            "disk_gib": cluster.node_disk_gib,
            "image": self._iris.image,
            "region": self._iris.region,
            "priority": cluster.priority or "batch",
            # A run's worker counts its own retries: those that brought no new checkpoint.
            "max_retries_preemption": _PREEMPTIONS if counts_retries else cluster.restarts,
            "secrets": list(bundle.job.secrets),
        }

    def submit(self, bundle: Bundle) -> Document:
        if self._iris.local and self._local is None:
            cluster = LocalCluster(self._client.python, self._cluster.node_count)
            self._local = self._resources.enter_context(cluster)
        request, job = self.request(bundle), {}
        if self._local:
            Location.parse(request["output"]).write(b"")
            job = {"local": self._local.address | {"output": request["output"]}}
        try:
            with on_disk(bundle.files) as folder:
                return job | dict(self._client.call("submit", self._where(job), request, folder))
        except SchedulerError as error:
            if "client is too old" not in str(error):
                raise
            # Drop Iris's own advice, which is to upgrade the experiment's packages.
            raise SchedulerError(str(error).partition(" A build date")[0] + _TOO_OLD) from None

    def poll(self, job: Document) -> JobState:
        try:
            if "local" not in job or is_running(job["local"]):
                return self._poll(job)
        except SchedulerError as error:
            if "local" not in job or "refused" not in str(error):
                raise
        return JobState("forgotten", "Its local Iris cluster has ended.")

    def _poll(self, job: Document) -> JobState:
        if (status := self._client.call("status", self._where(job), job["id"])) is None:
            return JobState("forgotten", "Iris no longer knows the job.")
        state = status["state"]
        if state in ("pending", "building", "unspecified"):
            return JobState("queued", status["pending_reason"])
        if state in ("running", "succeeded"):
            return JobState(state)
        detail = f"Iris says {state}: {' '.join(status['error'].split())[:300]}"
        return JobState("cancelled" if state == "killed" else "failed", detail)

    def output(self, job: Document) -> str:
        if "local" in job:
            file = Location.parse(job["local"]["output"])
            return file.read().decode(errors="replace") if file.exists() else ""
        return str(self._client.call("output", self._where(job), job["id"]))

    def cancel(self, job: Document) -> None:
        self._client.call("cancel", self._where(job), job["id"])

    def close(self) -> None:
        self._resources.close()

    def _where(self, job: Document) -> Document:
        url = job["local"]["url"] if "local" in job else self._iris.controller
        return {"cluster": self._iris.cluster, "config": self._iris.config, "controller": url}


def iris_client(version: str) -> Client:
    # Both are published as development builds, and uv would prefer a final release from long ago.
    iris = f">={TESTED_VERSION}" if version == "latest" else f"=={version}"
    finelog = f"{'==' if version == TESTED_VERSION else '>='}{_FINELOG}"
    return Client(
        "iris",
        [f"marin-iris[controller]{iris}", f"marin-finelog{finelog}"],
        STANDALONE / "iris_calls.py",
    )

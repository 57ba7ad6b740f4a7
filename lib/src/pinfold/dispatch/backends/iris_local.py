"""A real Iris cluster on this machine's loopback, in a process of its own.

It outlives its launcher, as any cluster does, and ends once that has gone and its jobs are over.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from typing import Self

import psutil

from pinfold.dispatch.backends import SchedulerError
from pinfold.spec.job import TUNING_VARIABLES
from pinfold.spec.secrets import is_secret_name
from pinfold.store.documents import Document

_LINGER_SECONDS = 5.0


class LocalCluster:
    def __init__(self, workers: int) -> None:
        # Tasks inherit this environment. What a job needs must come with the job, as elsewhere.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (is_secret_name(name) or name.startswith((*TUNING_VARIABLES, "IRIS_")))
        }
        with tempfile.TemporaryFile() as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(workers)],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
            url = self._process.stdout.readline().decode().strip() if self._process.stdout else ""
            if not url:
                errors.seek(0)
                why = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise SchedulerError(f"The local Iris cluster did not start: {why}")
        started = psutil.Process(self._process.pid).create_time()
        self.address: Document = {"url": url, "pid": self._process.pid, "started": started}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.stdin and self._process.stdout:
            self._process.stdin.close()
            if self._process.stdout.readline() != b"busy\n":
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_LINGER_SECONDS)


def _serve(workers: int, scratch: str) -> None:
    to_launcher = os.dup(1)
    os.dup2(2, 1)
    os.environ.update(MARIN_PREFIX=scratch, NO_GCE_CHECK="true")
    _stay_on_loopback()
    from iris.client.client import IrisClient
    from iris.cluster import local_cluster

    # It would overwrite the user's own login to a cluster named `local`.
    local_cluster.save_credentials = lambda _: None
    config = local_cluster.make_local_cluster_config(workers)
    cluster = local_cluster.LocalCluster(config)
    url = cluster.start()
    try:
        os.write(to_launcher, f"{url}\n".encode())
        sys.stdin.buffer.read()
        with IrisClient.remote(url) as client:
            if client.active_job_names_for_prefix("/"):
                with contextlib.suppress(OSError):
                    os.write(to_launcher, b"busy\n")
                while client.active_job_names_for_prefix("/"):
                    time.sleep(1)
                # So that a launcher which adopted a job can still learn how it ended.
                time.sleep(_LINGER_SECONDS)
    finally:
        cluster.close()


def _stay_on_loopback() -> None:
    """These probes have no off switch, so they are replaced before Iris imports them."""
    import iris.cluster.platforms.types
    import rigging.filesystem.cluster_config

    iris.cluster.platforms.types.probe_outbound_ip = lambda: "127.0.0.1"
    rigging.filesystem.cluster_config.region_from_metadata = lambda: None

    import iris.cluster.worker.env_probe

    iris.cluster.worker.env_probe._is_gcp_vm = lambda: False


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="pinfold-iris-", ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        tempfile.tempdir = folder
        _serve(int(sys.argv[1]), folder)
    os._exit(0)

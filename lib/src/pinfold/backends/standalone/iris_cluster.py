"""A real Iris cluster on loopback, with as many workers as the argument says. It prints its URL.

It outlives its launcher, as any cluster does, and ends once that has gone and its jobs are over.
"""

import contextlib
import os
import sys
import tempfile
import time

_LINGER_SECONDS = 5.0


def _serve(workers: int, scratch: str) -> None:
    to_launcher = os.dup(1)
    os.dup2(2, 1)
    os.environ.update(MARIN_PREFIX=scratch, NO_GCE_CHECK="true")
    stay_on_loopback()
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


def stay_on_loopback() -> None:
    """Replace Iris's network probes, which have no off switch, before Iris imports them."""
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

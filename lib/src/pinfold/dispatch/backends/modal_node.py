"""What Modal calls in each container: it starts the same worker as every other back end."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from pinfold.dispatch.bundle import JOB
from pinfold.spec.job import HOST_VARIABLE, INTERRUPTED_EXIT_CODE, RANK_VARIABLE


def run_node(job: str, handover_after: float) -> int:
    """Modal retries a call that raises, each time with a new time limit. A failed run returns."""
    environment = dict(os.environ)
    if json.loads(job)["placement"]["nodes"] > 1:
        import modal

        cluster = modal.Cluster.from_context()
        rank = cluster.container_rank()
        environment |= {RANK_VARIABLE: str(rank), HOST_VARIABLE: cluster.container_ips()[rank]}
    with tempfile.TemporaryDirectory(prefix="pinfold-") as folder:
        Path(folder, JOB).write_text(job)
        command = [sys.executable, "-P", "-m", "pinfold.train", JOB]
        worker = subprocess.Popen(command, cwd=folder, env=environment)
        try:
            code = worker.wait(handover_after)
        except subprocess.TimeoutExpired:
            worker.send_signal(signal.SIGUSR1)
            code = worker.wait()
        except BaseException:  # Preempted or cancelled: there may be time for a checkpoint.
            worker.terminate()
            worker.wait()
            raise
    if code in (INTERRUPTED_EXIT_CODE, -signal.SIGUSR1):
        raise InterruptedError("The run has saved, and goes on in a new container.")
    return code

"""What Modal calls in each container: it starts the same worker as every other back end."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_INTERRUPTED_EXIT_CODE = 76


def run_node(
    files: dict[str, str],
    handover_after: float,
    arguments: list[str],
    nodes: int,
    task: int | None = None,
) -> int:
    """Run the worker and return its exit code, or raise if it was interrupted.

    Modal retries a call that raises, each time with a new time limit. So a failed run returns.
    """
    # Modal leaves uv in /.uv when it builds the image, and a worker installs locked tools with it.
    environment = dict(os.environ, PATH=f"{os.environ.get('PATH', os.defpath)}:/.uv")
    if task is not None:
        environment["PINFOLD_RANK"] = str(task)
    if nodes > 1:
        import modal

        cluster = modal.Cluster.from_context()
        rank = cluster.container_rank()
        environment |= {"PINFOLD_RANK": str(rank), "PINFOLD_HOST": cluster.container_ips()[rank]}
    with tempfile.TemporaryDirectory(prefix="pinfold-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, "utf-8")
        worker = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment)
        try:
            code = worker.wait(handover_after)
        except subprocess.TimeoutExpired:
            worker.send_signal(signal.SIGUSR1)
            code = worker.wait()
        except BaseException:  # Preempted or cancelled: there may be time for a checkpoint.
            worker.terminate()
            worker.wait()
            raise
    if code in (_INTERRUPTED_EXIT_CODE, -signal.SIGUSR1) or (task is not None and code < 0):
        raise InterruptedError("The run has saved, and goes on in a new container.")
    return code

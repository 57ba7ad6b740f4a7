"""A cluster's node with several devices: torchrun starts a worker for each."""

import contextlib
import importlib
import json
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

import psutil

from pinfold.spec.job import INTERRUPTED_EXIT_CODE, PROCESS_VARIABLE, RANK_VARIABLE, Job, Placement
from pinfold.worker.chores import repeat
from pinfold.worker.stopping import SIGNALS

_AGENT_VARIABLE = "PINFOLD_TORCHRUN_PID"


def needs_torchrun(placement: Placement) -> bool:
    is_started = _AGENT_VARIABLE in os.environ or PROCESS_VARIABLE in os.environ
    return placement.processes > 1 and not is_started


def rank(placement: Placement) -> int:
    """Return this process's rank in the job. If torchrun started it, make it end with torchrun."""
    node = int(os.environ.get(RANK_VARIABLE, 0))
    if placement.processes == 1:
        return node
    if _AGENT_VARIABLE not in os.environ:
        return node * placement.processes + int(os.environ[PROCESS_VARIABLE])
    # torchrun starts each worker in a new session, which a kill of the node's group misses.
    agent = int(os.environ[_AGENT_VARIABLE])
    repeat(lambda: None if os.getppid() == agent else os.killpg(0, signal.SIGKILL), 0.1)
    return node * placement.processes + int(os.environ["LOCAL_RANK"])


def start_processes(job: Job) -> int:
    """Run this node's workers under torchrun, and return the node's exit code.

    Nodes find each other through the gang, as with any engine.
    """
    # Imported by name, or torch would be in the id of every node that has no use for it.
    errors = importlib.import_module("torch.distributed.elastic.multiprocessing.errors")
    torchrun = importlib.import_module("torch.distributed.run")

    def pass_on(number: int, _: object) -> None:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                child.send_signal(number)

    for number in SIGNALS:
        signal.signal(number, pass_on)
    os.environ[_AGENT_VARIABLE] = str(os.getpid())
    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        file = Path(scratch, "job.json")
        file.write_text(json.dumps(job.to_dict()))
        options = {
            "nproc-per-node": job.placement.processes,
            "rdzv-backend": "c10d",
            "rdzv-endpoint": "127.0.0.1:0",
            "local-addr": "127.0.0.1",
            "log-dir": scratch,
            # On the signals that it handles, it kills the workers after 30 s, saved or not.
            "signals-to-handle": "SIGHUP",
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        try:
            torchrun.run(
                torchrun.parse_args(
                    [*flags, "--no-python", sys.executable, "-Pm", "pinfold.worker", str(file)]
                )
            )
        except errors.ChildFailedError as error:
            code = int(error.get_first_failure()[1].exitcode)
            return code if code > 0 else INTERRUPTED_EXIT_CODE
    return 0

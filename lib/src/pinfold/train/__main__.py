"""The worker's entry, the same on every back end.

The job is in the file that the argument names. Without one, it is on the first line of standard
input, and the worker lives only while that stays open.
"""

import contextlib
import gc
import json
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

from pinfold.pins.bytecode import keep_bytecode
from pinfold.spec.job import ERROR_PREFIX, Job
from pinfold.store.outages import riding_out
from pinfold.train import environment
from pinfold.train.failures import explain
from pinfold.train.follower import follow
from pinfold.train.torch import node
from pinfold.train.worker import Leader


def _die_with_launcher() -> None:
    # Not `sys.stdin`: a thread that holds its lock would crash the interpreter at exit.
    while os.read(0, 1024):
        pass
    os.killpg(0, signal.SIGKILL) if os.getpgrp() == os.getpid() else os._exit(1)


def _work(job: Job) -> int:
    output = os.dup(2)  # Standard error itself is about to become the attempt's log.

    def report(message: str) -> None:
        with contextlib.suppress(OSError):
            os.write(output, os.fsencode(f"{ERROR_PREFIX}{' '.join(message.splitlines())}\n"))

    try:
        environment.enter(job)
        environment.check_harness(job)
        if node.needs_torchrun(job.placement):
            return node.start_processes(job)
        inputs = tempfile.TemporaryDirectory(prefix="pinfold-")
        with riding_out(), inputs:
            environment.add_stored_code(job, Path(inputs.name))
            job = environment.with_stored_inputs(job, Path(inputs.name))
            if rank := node.rank(job.placement):
                follow(job, rank, inputs.cleanup)
            return Leader(job, report).work()
    except Exception as error:
        report(explain(error, job))
        return 1


def main() -> None:
    keep_bytecode()
    # Importing a framework makes millions of objects, and almost no garbage.
    gc.set_threshold(200_000, 20, 20)
    # Until there is a step to save, the warning of a time limit must not kill the worker.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.argv[1:]:
        text = Path(sys.argv[1]).read_bytes()
    else:
        text = sys.stdin.buffer.readline()
        threading.Thread(target=_die_with_launcher, name="lifeline", daemon=True).start()
    # All is written by now, and the libraries' own threads and exit hooks can only delay or hang.
    os._exit(_work(Job.from_dict(json.loads(text))))


if __name__ == "__main__":
    main()

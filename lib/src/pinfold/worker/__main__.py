"""The worker's entry, the same on every back end.

The job is in the file that the argument names. Without one, it is on the first line of standard
input, and the worker lives only while that stays open.
"""

import contextlib
import gc
import json
import os
import pkgutil
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import cast

from pinfold.project.bytecode import keep_bytecode
from pinfold.spec.components import WORK
from pinfold.spec.job import ERROR_PREFIX, STANDBY_VARIABLE, Job, job_from_dict
from pinfold.store.outages import riding_out
from pinfold.worker import environment, torchrun
from pinfold.worker.array import ArrayWork, run_task
from pinfold.worker.failures import explain
from pinfold.worker.follower import Follower
from pinfold.worker.leader import Leader, Work
from pinfold.worker.leaving import Exit, job_before_restart

_its_turn = threading.Event()


def _die_with_launcher() -> None:
    # Not `sys.stdin`: a thread that holds its lock would crash the interpreter at exit.
    while os.read(0, 1024):
        _its_turn.set()
    os.killpg(0, signal.SIGKILL) if os.getpgrp() == os.getpid() else os._exit(1)


def _first_line() -> bytes:
    """What follows it only says that a worker on standby may begin."""
    line = bytearray()
    while b"\n" not in line and (more := os.read(0, 2**16)):
        line += more
    job, _, rest = bytes(line).partition(b"\n")
    if rest:
        _its_turn.set()
    return job


def _work(job: Job, leave: Exit, is_on_standby: bool) -> int:
    def report(message: str) -> None:
        with contextlib.suppress(OSError):
            os.write(leave.output, os.fsencode(f"{ERROR_PREFIX}{' '.join(message.splitlines())}\n"))

    try:
        environment.enter(job)
        environment.check_harness(job)
        environment.restrict_imports_to(job)
        if is_on_standby:
            with contextlib.suppress(Exception):  # It fails again where there is a log.
                pkgutil.resolve_name(job.get("engine"))
            _its_turn.wait()
        if torchrun.needs_torchrun(job.placement):
            return torchrun.start_processes(job)
        scratch = tempfile.TemporaryDirectory(prefix="pinfold-")
        leave.tidy = scratch.cleanup
        with riding_out():
            environment.add_stored_code(job, Path(scratch.name, "code"))
            work: Work = pkgutil.resolve_name(WORK[job.action])(job, Path(scratch.name))
            rank = torchrun.rank(job.placement)
            if job.placement.tasks:
                return run_task(job, cast(ArrayWork, work), rank, report)
            if rank:
                Follower(job, rank, leave).follow(work.follow)
            return Leader(job, work, report, leave).lead()
    except Exception as error:
        report(explain(error, job))
        return 1


def main() -> None:
    keep_bytecode()
    # Else the order of a set would differ from one attempt to the next.
    if os.environ.get("PYTHONHASHSEED") != "0":
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONHASHSEED": "0"})
    # Importing a framework makes millions of objects, and almost no garbage.
    gc.set_threshold(200_000, 20, 20)
    # Until there is a step to save, the warning of a time limit must not kill the worker.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    is_on_standby = bool(os.environ.pop(STANDBY_VARIABLE, None))
    if sys.argv[1:]:
        text = job_before_restart() or Path(sys.argv[1]).read_bytes()
    else:
        text = job_before_restart() or _first_line()
        threading.Thread(target=_die_with_launcher, name="lifeline", daemon=True).start()
    # All is written by now, and the libraries' own threads and exit hooks can only delay or hang.
    leave = Exit(text)
    leave(_work(job_from_dict(json.loads(text)), leave, is_on_standby))


if __name__ == "__main__":
    main()

"""The worker's entry, the same on every back end.

The job is in the file that the argument names. Without one, it is on the process's channel, and
the worker lives only while its standard input stays open.
"""

import contextlib
import json
import os
import pkgutil
import platform
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import BinaryIO, cast

from pinfold.processes.serving import serve_if_asked, take_channel
from pinfold.project.bytecode import keep_bytecode
from pinfold.runner.failures import explain
from pinfold.spec.base import Spec
from pinfold.spec.job import ERROR_PREFIX, Job, job_from_dict
from pinfold.spec.startup import Startup
from pinfold.store.outages import riding_out
from pinfold.worker import environment, torchrun
from pinfold.worker.array import ArrayWork, job_of_task, run_function, run_task
from pinfold.worker.follower import Follower
from pinfold.worker.leader import Leader, Work
from pinfold.worker.leaving import Exit


def _die_with_launcher() -> None:
    # Not `sys.stdin`: a thread that holds its lock would crash the interpreter at exit.
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL) if os.getpgrp() == os.getpid() else os._exit(1)


def _warm_up(channel: BinaryIO) -> None:
    """Do what the workers of a fork server have in common."""
    environment.begin(startup := Startup.from_dict(json.load(channel)))
    modules = [pkgutil.resolve_name(name) for name in startup.modules]
    Spec.read_all_field_types()
    platform.python_version()  # It compiles a large regular expression.
    if startup.function:  # The module of the job's work starts the function's own fork server.
        modules[0].warm_up(startup.function)


def _work(job: Job, leave: Exit) -> int:
    def report(message: str) -> None:
        with contextlib.suppress(OSError):
            os.write(leave.output, os.fsencode(f"{ERROR_PREFIX}{' '.join(message.splitlines())}\n"))

    try:
        environment.enter(job)
        if torchrun.needs_torchrun(job.placement):
            return torchrun.start_processes(job)
        scratch = tempfile.TemporaryDirectory(prefix="pinfold-")
        leave.tidy = scratch.cleanup
        with riding_out():
            rank = torchrun.rank(job.placement)
            array = job if job.array else None
            if array:
                environment.enter(job := job_of_task(array, rank))
            environment.add_stored_code(job, Path(scratch.name, "code"))
            work: Work = pkgutil.resolve_name(job.work)(job, Path(scratch.name))
            if array:
                return run_function(job, work, report)
            if job.placement.tasks:
                return run_task(job, cast(ArrayWork, work), rank, report)
            if rank:
                Follower(job, rank, leave).follow(work.follow)
            return Leader(job, work, report, leave).lead()
    except Exception as error:
        report(explain(error, job.secrets))
        return 1


def main() -> None:
    keep_bytecode()
    # Else the order of a set would differ from one attempt to the next.
    if os.environ.get("PYTHONHASHSEED") != "0":
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONHASHSEED": "0"})
    environment.collect_garbage_rarely()
    # Until there is a step to save, the warning of a time limit must not kill the worker.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    serve_if_asked(_warm_up)
    with open(take_channel() or sys.argv[1], "rb") as file:
        text = file.read()
    if not sys.argv[1:]:
        threading.Thread(target=_die_with_launcher, name="lifeline", daemon=True).start()
    # All is written by now, and the libraries' own threads and exit hooks can only delay or hang.
    leave = Exit(text)
    leave(_work(job_from_dict(json.loads(text)), leave))


if __name__ == "__main__":
    main()

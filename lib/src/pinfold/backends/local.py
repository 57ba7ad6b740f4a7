"""The local back end: a worker is a child process that cannot outlive its launcher."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import ClassVar

from pinfold.backends import End
from pinfold.project.lock import Lock
from pinfold.spec.cluster import Cluster
from pinfold.spec.components import is_built_in
from pinfold.spec.job import (
    BUSY_EXIT_CODE,
    HOST_VARIABLE,
    RANK_VARIABLE,
    STANDBY_VARIABLE,
    Job,
    RunJob,
    first_error,
)
from pinfold.store.attempts import record_crash
from pinfold.store.documents import Document
from pinfold.store.runs import NodeFolder, Status

_SHORT_FLOPS = 1e14
"""Beside more, a start is not worth the memory of a second worker."""
_log = logging.getLogger(__name__)


class ThisMachine(Cluster):
    ignored: ClassVar[tuple[str, ...]] = (
        *("accelerator", "device_memory_gib", "cpus", "memory_gib"),
        *("priority", "retries", "install", "shared_filesystem"),
    )
    has_queue: ClassVar[bool] = False

    @property
    def is_this_machine(self) -> bool:
        return True


class LocalBackend:
    profile = ThisMachine

    def __init__(self, cluster: ThisMachine) -> None:
        self._standby: LocalWorker | None = None

    def problems(self) -> Iterator[str]:
        return iter(())

    def describe(self, job: Job, lock: Lock, folder: NodeFolder) -> Document:
        return {"files": {"job.json": json.dumps(job.to_dict(), indent=1)}}

    def start(self, job: Job, lock: Lock, folder: NodeFolder, earlier: int) -> "LocalJob":
        if self._standby and self._standby.job is job:
            worker, self._standby = self._standby, None
            worker.begin()
            return LocalJob(worker, folder)
        return LocalJob(LocalWorker(job), folder)

    def stand_by(self, job: Job) -> None:
        """Has the next of several short runs import its framework while the last one trains."""
        if not (self._standby and self._standby.job is job) and _is_short(job):
            self.close()
            self._standby = LocalWorker(job, is_on_standby=True)

    def close(self) -> None:
        if worker := self._standby:
            self._standby = None
            worker.close()


def _is_short(job: Job) -> bool:
    if not isinstance(job, RunJob) or job.run.benchmark or job.placement.ranks > 1:
        return False
    flops = (job.header.get("flops_per_token") or 0) * (job.header.get("tokens") or 0)
    return is_built_in(job.engine or "") and 0 < flops < _SHORT_FLOPS


class LocalJob:
    def __init__(self, worker: "LocalWorker", folder: NodeFolder) -> None:
        self.job = worker.job
        self._folder = folder
        self._worker: LocalWorker | None = worker
        self._stopping = False

    def poll(self) -> End | None:
        if not self._worker or (code := self._worker.poll()) is None:
            return None
        failure, self._worker = self._worker.close(), None
        if code in (0, BUSY_EXIT_CODE) or (self._stopping and code < 0):
            return End(again=code == BUSY_EXIT_CODE)
        with contextlib.suppress(OSError):
            record_crash(self._folder, failure)
        return End(failure)

    def status(self) -> Status:
        return self._folder.status()

    def leave(self, profile: str | None) -> bool:
        if self._worker and not self._stopping:
            self._stopping = True
            self._worker.stop()
            _log.info("Stopping after a checkpoint. Press Ctrl-C again to stop at once.")
        return True

    def close(self) -> None:
        if self._worker:
            self._worker.close()


class LocalWorker:
    """With several nodes, each is a process on this machine."""

    def __init__(self, job: Job, is_on_standby: bool = False) -> None:
        self.job = job
        self._variables = {
            HOST_VARIABLE: "127.0.0.1",
            STANDBY_VARIABLE: "1" * is_on_standby,
            "PYTHONHASHSEED": "0",  # Else the worker starts itself again to set it.
        }
        self._errors = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (closed in `close`)
        self._ranks = [self._start(job, rank) for rank in range(job.placement.nodes)]

    def _start(self, job: Job, rank: int) -> subprocess.Popen[bytes]:
        # The worker watches its standard input, which closes however this process ends. A session
        # of its own keeps the terminal's Ctrl-C from reaching it in the middle of a save.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pinfold.worker"],
            env=os.environ | self._variables | {RANK_VARIABLE: str(rank)},
            stdin=subprocess.PIPE,
            stdout=self._errors,
            stderr=self._errors,
            start_new_session=True,
        )
        _tell(process, json.dumps(job.to_dict()))
        return process

    def begin(self) -> None:
        _tell(self._ranks[0], "begin")

    def poll(self) -> int | None:
        """Rank 0's exit code, or None while it runs."""
        leader, *others = self._ranks
        if any(rank.poll() for rank in others):
            # Rank 0 records the cause and ends, unless that rank died before it could join.
            with contextlib.suppress(subprocess.TimeoutExpired):
                return leader.wait(15)
            return 1
        return leader.poll()

    def stop(self) -> None:
        """Ask for a checkpoint and an exit after the current step."""
        self._ranks[0].terminate()

    def close(self) -> str:
        """End the worker and all that it started. Returns why it failed, if it did."""
        for rank in self._ranks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(rank.pid, signal.SIGKILL)
            rank.wait()
            if rank.stdin:
                with contextlib.suppress(BrokenPipeError):
                    rank.stdin.close()
        with self._errors as errors:
            errors.seek(0)
            lines = errors.read().decode(errors="replace").strip().splitlines()
        code, who = self._ranks[0].returncode, "Rank 0" if self._ranks[1:] else "The worker"
        if ours := first_error(lines):
            return ours
        if code == -signal.SIGKILL:
            return f"{who} was killed (SIGKILL). If memory ran out, lower --microbatch."
        if code < 0:
            return f"{who} died of {signal.Signals(-code).name}."
        return lines[-1] if lines else f"{who} exited with code {code}."


def _tell(process: subprocess.Popen[bytes], line: str) -> None:
    if process.stdin:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(line.encode() + b"\n")
            process.stdin.flush()

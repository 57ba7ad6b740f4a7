"""The local back end: a worker is a child process that cannot outlive its launcher."""

import contextlib
import json
import logging
import signal
import tempfile
from collections.abc import Iterator
from typing import ClassVar

from pinfold.backends import End
from pinfold.backends.local.warm import WarmServers, worker_program
from pinfold.processes.starting import Child, ForkServer, channel_with
from pinfold.project.locks.lock import Lock
from pinfold.spec.cluster import Cluster
from pinfold.spec.job import (
    BUSY_EXIT_CODE,
    PROCESS_VARIABLE,
    RANK_VARIABLE,
    Job,
    first_error,
)
from pinfold.store.attempts import record_crash
from pinfold.store.documents import Document
from pinfold.store.runs import NodeFolder, Status

_SHORT_FLOPS = 1e14
"""The FLOPs from which a run starts afresh, since a fork would save it next to nothing."""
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
        self._servers = WarmServers()

    def problems(self) -> Iterator[str]:
        return iter(())

    def describe(self, job: Job, lock: Lock, folder: NodeFolder) -> Document:
        return {"files": {"job.json": json.dumps(job.to_dict(), indent=1)}}

    def start(self, job: Job, lock: Lock, folder: NodeFolder, earlier: int) -> "LocalJob":
        server = None
        if _can_fork(job):
            # A worker that starts afresh claims its node at once, where a new server would first
            # spend seconds on importing a framework. So only a kept server is worth the wait.
            is_worth_it = self._servers.are_kept or not job.framework_modules
            server = self._servers.start(job) if is_worth_it else self._servers.find(job)
        return LocalJob(LocalWorker(job, server), folder)

    def expect(self, job: Job) -> None:
        """Have a server import the framework of a job that is still to start."""
        if _can_fork(job):
            self._servers.start(job)

    def close(self) -> None:
        self._servers.close()


def _can_fork(job: Job) -> bool:
    """Return whether a fork server is worth its memory."""
    return job.flops < _SHORT_FLOPS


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

    @property
    def processes(self) -> list[Child]:
        return self._worker.ranks if self._worker else []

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
    """A job's processes on this machine, one for each rank."""

    def __init__(self, job: Job, server: ForkServer | None = None) -> None:
        self.job = job
        self._errors = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (closed in `close`)
        self.ranks = [self._start(rank, server) for rank in range(job.placement.ranks)]

    def _start(self, rank: int, server: ForkServer | None) -> Child:
        node, process = map(str, divmod(rank, self.job.placement.processes))
        program = worker_program(self.job, {RANK_VARIABLE: node, PROCESS_VARIABLE: process})
        output = self._errors.fileno()
        with channel_with(json.dumps(self.job.to_dict()).encode()) as channel:
            return Child(program, channel.fileno(), (output, output), server=server)

    def poll(self) -> int | None:
        """Return rank 0's exit code, or None while it runs."""
        leader, *others = self.ranks
        if any([rank.poll() for rank in others]):  # noqa: C419  (each may have a reply to read)
            # Rank 0 records the cause and ends, unless the failed rank died before it could join.
            code = leader.wait(15)
            return 1 if code is None else code
        return leader.poll()

    def stop(self) -> None:
        """Ask for a checkpoint and an exit after the current step."""
        self.ranks[0].send_signal(signal.SIGTERM)

    def close(self) -> str:
        """End the worker and all that it started. Return why it failed, if it did."""
        for rank in self.ranks:
            rank.close()
        with self._errors as errors:
            errors.seek(0)
            lines = errors.read().decode(errors="replace").strip().splitlines()
        code, who = self.ranks[0].returncode or 0, "Rank 0" if self.ranks[1:] else "The worker"
        if reported := first_error(lines):
            return reported
        if code == -signal.SIGKILL:
            return f"{who} was killed (SIGKILL). If memory ran out, lower --microbatch."
        if code < 0:
            return f"{who} died of {signal.Signals(-code).name}."
        return lines[-1] if lines else f"{who} exited with code {code}."

"""The fork servers from which this machine's workers start."""

import contextlib
import dataclasses
import json
import os
import re
import sys
from pathlib import Path

from pinfold.machine import TUNED_HEAP, installed_versions
from pinfold.preflight.devices import local_hardware
from pinfold.processes.starting import ForkServer, Program
from pinfold.spec.errors import InputError, brief
from pinfold.spec.job import HOST_VARIABLE, Job
from pinfold.spec.startup import Startup
from pinfold.store.documents import digest

KEEP_VARIABLE = "PINFOLD_KEEP_WARM_SECONDS"
"""The variable for how long a fork server awaits another launch once its launcher has ended."""
_MOST_SERVERS = 4
"""The most fork servers that a launcher keeps. One with a framework holds 500 to 800 MB."""
_HUGE_PAGE_FLOPS = 1e12
"""The FLOPs from which a run's faster steps outweigh the time that clearing huge pages takes."""
_SHELL_VARIABLES = ("_", "PWD", "OLDPWD", "SHLVL")
_INHERITED_STATUS = re.compile(r"(?m)^(?:Umask|[UG]id|Groups|Cap|NoNewPrivs|Seccomp|\w+_allowed).*")


def worker_program(job: Job, variables: dict[str, str] | None = None) -> Program:
    # Without the hash seed, the worker would start itself again to set it.
    fixed = {HOST_VARIABLE: "127.0.0.1", "PYTHONHASHSEED": "0"}
    defaults = TUNED_HEAP if _gains_from_huge_pages(job) else {}
    if job.placement.processes > 1:
        # As torchrun does on a cluster. Else each process would start a thread for every core.
        defaults = defaults | {"OMP_NUM_THREADS": "1"}
    return Program(
        ["-m", "pinfold.worker"], defaults | dict(os.environ) | fixed | (variables or {})
    )


def _gains_from_huge_pages(job: Job) -> bool:
    if job.flops < _HUGE_PAGE_FLOPS:
        return False
    return (job.placement.platform or local_hardware().platform) == "cpu"


class WarmServers:
    """A launcher's fork servers, one for each way in which its workers start."""

    def __init__(self) -> None:
        self._servers: dict[str, ForkServer] = {}
        """The connected servers by name, with the most recently used last."""
        self._keep_seconds = _keep_seconds()

    @property
    def are_kept(self) -> bool:
        """Whether servers outlive this launcher, for the next one."""
        return self._keep_seconds > 0

    def find(self, job: Job) -> ForkServer | None:
        """Return the server for a job, if one has been started. It may still be importing."""
        return self._find(job, self._name_of(job))

    def start(self, job: Job) -> ForkServer:
        """Return the server for a job, and start one if there is none."""
        name = self._name_of(job)
        if server := self._find(job, name):
            return server
        startup = json.dumps(dataclasses.asdict(Startup.of(job)))
        public_name = name if self.are_kept else None
        server = ForkServer.start(
            worker_program(job), startup.encode(), public_name, self._keep_seconds
        )
        return self._remember(name, server)

    def close(self) -> None:
        """Disconnect from all servers, and end those that are not kept. No worker may be left."""
        while self._servers:
            self._servers.popitem()[1].close(at_once=not self.are_kept)

    def _find(self, job: Job, name: str) -> ForkServer | None:
        server = self._servers.pop(name, None)
        if server and server.is_spent:
            server.close()
            server = None
        if not server and self.are_kept:
            server = ForkServer.find(worker_program(job), name)
        return server and self._remember(name, server)

    def _remember(self, name: str, server: ForkServer) -> ForkServer:
        self._servers[name] = server
        if len(self._servers) > _MOST_SERVERS:
            self._servers.pop(next(iter(self._servers))).close()
        return server

    def _name_of(self, job: Job) -> str:
        """Return a digest of all that a worker inherits from its server."""
        environment = worker_program(job).environment
        variables = {k: value for k, value in environment.items() if k not in _SHELL_VARIABLES}
        code = [job.header["harness"], job.inputs.get("lock")]
        # Within one launch these cannot differ.
        process = _what_children_inherit() if self.are_kept else None
        return digest([repr(Startup.of(job)), code, variables, process])


def _keep_seconds() -> float:
    text = os.environ.get(KEEP_VARIABLE) or "0"
    if not re.fullmatch(r"[0-9]{1,6}", text):
        raise InputError(
            f"{KEEP_VARIABLE} is {brief(text)}. Give it a whole number of seconds, such as 600."
        )
    return int(text) if sys.platform == "linux" else 0


def _what_children_inherit() -> list[object]:
    """Return this process's Python, packages, rights, limits, cores and namespaces."""
    proc = Path("/proc/self")
    inherited: list[object] = [sys.executable, installed_versions(), os.nice(0)]
    inherited += _INHERITED_STATUS.findall((proc / "status").read_text())
    inherited += [os.readlink(link) for link in sorted((proc / "ns").iterdir())]
    for name in ("limits", "cgroup"):
        with contextlib.suppress(FileNotFoundError):
            inherited.append((proc / name).read_text())
    return inherited

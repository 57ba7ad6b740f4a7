"""The fork servers from which this machine's workers start."""

import contextlib
import dataclasses
import json
import os
import re
import sys
from pathlib import Path

from pinfold.machine import installed_versions
from pinfold.processes.starting import ForkServer, Program
from pinfold.spec.errors import InputError, brief
from pinfold.spec.job import HOST_VARIABLE, Job
from pinfold.spec.startup import Startup
from pinfold.store.documents import digest

KEEP_VARIABLE = "PINFOLD_KEEP_WARM_SECONDS"
"""Sets how long a fork server waits for another launch, once its launcher has ended."""
_MOST_SERVERS = 4
"""A server that has imported a framework holds 500 to 800 MB."""
_SHELL_VARIABLES = ("_", "PWD", "OLDPWD", "SHLVL")
_INHERITED_STATUS = re.compile(r"(?m)^(?:Umask|[UG]id|Groups|Cap|NoNewPrivs|Seccomp|\w+_allowed).*")


def worker_program(variables: dict[str, str] | None = None) -> Program:
    # Without the hash seed, the worker would start itself again to set it.
    own = {HOST_VARIABLE: "127.0.0.1", "PYTHONHASHSEED": "0"}
    return Program(["-m", "pinfold.worker"], os.environ | own | (variables or {}))


class WarmServers:
    """A launcher's fork servers, one for each way in which its workers start."""

    def __init__(self) -> None:
        self._servers: dict[str, ForkServer] = {}
        """By name, with the most recently used last."""
        self._keep_seconds = _keep_seconds()

    @property
    def are_kept(self) -> bool:
        """Whether servers outlive this launcher, for the next one."""
        return self._keep_seconds > 0

    def find(self, job: Job) -> ForkServer | None:
        """Return the server for a job, if one has been started. It may still be importing."""
        name = self._name_of(job)
        server = self._servers.pop(name, None)
        if server and server.is_spent:
            server.close()
            server = None
        if not server and self.are_kept:
            server = ForkServer.find(worker_program(), name)
        return server and self._remember(name, server)

    def start(self, job: Job) -> ForkServer:
        """Return the server for a job, and start one if there is none."""
        if server := self.find(job):
            return server
        name, startup = self._name_of(job), json.dumps(dataclasses.asdict(Startup.of(job)))
        public_name = name if self.are_kept else None
        server = ForkServer.start(
            worker_program(), startup.encode(), public_name, self._keep_seconds
        )
        return self._remember(name, server)

    def close(self) -> None:
        """Call it once every worker has ended."""
        while self._servers:
            self._servers.popitem()[1].close(at_once=not self.are_kept)

    def _remember(self, name: str, server: ForkServer) -> ForkServer:
        self._servers[name] = server
        if len(self._servers) > _MOST_SERVERS:
            self._servers.pop(next(iter(self._servers))).close()
        return server

    def _name_of(self, job: Job) -> str:
        """Return a digest of all that a worker inherits from its server."""
        variables = {k: value for k, value in os.environ.items() if k not in _SHELL_VARIABLES}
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
    own = Path("/proc/self")
    found: list[object] = [sys.executable, installed_versions(), os.nice(0)]
    found += _INHERITED_STATUS.findall((own / "status").read_text())
    found += [os.readlink(link) for link in sorted((own / "ns").iterdir())]
    for name in ("limits", "cgroup"):
        with contextlib.suppress(FileNotFoundError):
            found.append((own / name).read_text())
    return found

"""The worker's side of a function's process: starting it, talking to it, and ending it."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pinfold.guard import guarding, variables
from pinfold.guard.policy import POLICY_VARIABLE, Policy
from pinfold.nodes.function.spec import ArtifactJob
from pinfold.processes.starting import Child, ForkServer, Program
from pinfold.runner.order import FunctionOrder, Role
from pinfold.spec.components import component_of
from pinfold.spec.declarations import Declarations, policy_for
from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import FunctionStartup
from pinfold.spec.signature import Call
from pinfold.store.supplies import supplies_of
from pinfold.worker.lab_files import lab_paths

_POLL_SECONDS = 0.02
_NOWHERE = "/nonexistent"
"""The placeholder for a function's own folders in the environment of its fork server."""


class FunctionError(PinfoldError):
    """A function has raised an error. Its traceback is in the log, or else here."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace


class FunctionDiedError(PinfoldError):
    """A function's process has ended without an answer."""

    def __init__(self, code: int) -> None:
        self.code = code
        if code == -signal.SIGKILL:
            how = "was killed (SIGKILL). If memory ran out, raise resources.memory_gib"
        elif code < 0:
            how = f"died of {signal.Signals(-code).name}"
        else:
            how = f"ended its process, with exit code {code}, and did not return"
        super().__init__(f"The function {how}.")


class StoppedError(Exception):
    """The node was asked to stop while its function ran."""


def guard_policy(
    job: ArtifactJob,
    declared: Declarations,
    code: Path,
    folder: Path,
    readable: Sequence[str],
    out: Path | None = None,
) -> Policy:
    """Prepare the guard of a function that has a process of its own, in a new folder."""
    (working := folder / "cwd").mkdir(parents=True)
    policy = policy_for(
        [declared],
        folder,
        (supplies := supplies_of(job))["tools"],
        python=supplies["python"],
        code=[f"{code}/"],
        lab_files=lab_paths(job, code),
        readable=list(readable),
        writable=[str(path) for path in (working, out) if path],
        harness_modules=list(job.header["imports"]["harness"]),
        experiment_files=list(job.experiment_files),
        hidden_packages=list(job.hidden_packages),
    )
    guarding.prepare(policy)
    if policy.python:
        _copy_harness(policy)
    return policy


def _copy_harness(policy: Policy) -> None:
    """Give a second environment, which has no harness installed, the modules in the node's id."""
    installed = Path(guarding.__file__).parents[2]
    for module in policy.harness_modules or ():
        path = Path(*module.split("."))
        path = path / "__init__.py" if (installed / path).is_dir() else path.with_suffix(".py")
        Path(policy.harness_copy, path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(installed / path, policy.harness_copy / path)


def start_server(function: FunctionStartup, role: Role) -> ForkServer:
    """Start the fork server for the functions of the jobs that have this startup.

    The workers' own server will not do: its memory and environment hold secrets.
    """
    policy = Policy([], _NOWHERE, variables=function.variables, network=function.network)
    modules = [role.__module__, *function.modules]
    order = json.dumps([dataclasses.asdict(function.limits), modules])
    return ForkServer.start(_program(policy if function.is_guarded else None), order.encode())


def _program(policy: Policy | None, working: str = _NOWHERE) -> Program:
    environment = variables.visible(policy, os.environ) if policy else dict(os.environ)
    environment |= {"PYTHONHASHSEED": variables.HASH_SEED, "PWD": working}
    environment.pop(POLICY_VARIABLE, None)  # The process guards itself before it starts a thread.
    if policy and policy.python:
        environment["PYTHONPATH"] = policy.harness_copy
    return Program(["-u", "-m", "pinfold.runner"], environment, policy.python if policy else None)


class FunctionProcess:
    """A process that runs one function, in an empty working folder, until it is closed."""

    def __init__(
        self,
        role: Role,
        job: ArtifactJob,
        call: Call,
        code: Path,
        policy: Policy | None,
        working: Path,
        server: ForkServer | None = None,
    ) -> None:
        self._connection, child_end = multiprocessing.Pipe()
        with child_end:
            program = _program(policy, str(working))
            self._process = Child(program, child_end.fileno(), folder=str(working), server=server)
        self._process.wait_until_started()
        limits, arguments = job.limits_of(bool(policy)), {} if policy else job.arguments
        self.send(
            FunctionOrder(
                component_of(role), call, str(code), policy, limits, job.secrets, arguments
            )
        )

    def close(self) -> None:
        with self._connection:
            self._process.close()

    def send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` will say how it died.
            self._connection.send(message)

    def receive(self, stop: threading.Event | None = None) -> tuple[str, Any]:
        """Return the next message's kind and content, or raise the function's error."""
        # The function's children may hold the connection open after it has died.
        while not self._connection.poll(_POLL_SECONDS) and self._process.poll() is None:
            if stop and stop.is_set():
                raise StoppedError
        kind, content = "", ("",)
        with contextlib.suppress(EOFError, OSError):
            if self._connection.poll():
                kind, content = self._connection.recv()
        if not kind:
            raise FunctionDiedError(self._process.wait() or 0)
        if kind == "error":
            raise FunctionError(*content)
        return kind, content

    def wait(self, stop: threading.Event) -> None:
        """Wait for the process to end, since its exit handlers and threads may still be writing."""
        while self._process.wait(_POLL_SECONDS) is None:
            if stop.is_set():
                raise StoppedError

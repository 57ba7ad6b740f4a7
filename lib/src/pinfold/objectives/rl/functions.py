"""Calling a run's rewards and its own rollout, in a process that may hang or die."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from typing import Any

import psutil

from pinfold.objectives.rl import serving
from pinfold.objectives.rl.spec import Rl
from pinfold.spec.errors import PinfoldError
from pinfold.store.documents import digest

_GRACE_SECONDS = 5
"""How long past the timeout the process gets, to print its stack and end itself."""


class Functions:
    """The experiment's functions. Their process starts at the first call."""

    def __init__(self, rl: Rl) -> None:
        self._calls = {path: call for path, call in rl.calls.items() if path != "rl.loss"}
        self._timeout = rl.timeout
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, setting: str, subject: str, key: object, request: str, *arguments: Any) -> Any:
        """Return the answer to a request for the function in `setting`.

        `key` seeds the function's random draws, and `subject` describes the sample in an error.
        """
        if not self._process:
            self._start()
        started = time.monotonic()
        try:
            self._connection.send((request, digest([setting, key]), arguments))
            if not self._connection.poll(self._timeout + _GRACE_SECONDS):
                raise EOFError
            failure, answer = self._connection.recv()
        except (EOFError, ConnectionError):
            has_hung = time.monotonic() - started >= self._timeout
            failure = (
                f"It had not returned after {self._timeout:g} seconds. The log has its stack. If "
                "it is only slow, raise rl.timeout"
                if has_hung
                else "Its process died. The log may say why"
            )
        if failure:
            raise self.error(setting, failure, subject)
        return answer

    def error(self, setting: str, failure: str, subject: str) -> PinfoldError:
        function = self._calls[setting].function
        return PinfoldError(
            f"{setting} ({function}) failed. {failure.rstrip('.')}. {subject}".strip()
        )

    def close(self) -> None:
        if not (process := self._process):
            return
        self._process = None
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()
        self._connection.close()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", serving.__name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # JAX would try to take most of an accelerator that the trainer holds.
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
            )
        try:
            self._connection.send((sys.path[0], self._calls, self._timeout))
            self._connection.recv()
        except (EOFError, ConnectionError):
            raise PinfoldError(
                "The process for the rewards could not start. The log says why."
            ) from None
        # What a module draws as it is imported must not depend on the step that a run resumes at.
        for setting in self._calls:
            self.call(setting, "", None, "load", setting)

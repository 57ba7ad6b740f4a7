"""Ending a worker's process from any thread, or starting it again in its own place."""

import contextlib
import os
import queue
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import NoReturn

import psutil

from pinfold.processes.messages import CHANNEL_VARIABLE
from pinfold.spec.job import STALLED_EXIT_CODE


class Exit:
    """A callable that ends the worker from any thread, or restarts it after a stall.

    Make it first of all, while the process still has its original output and environment variables.
    """

    def __init__(self, job: bytes) -> None:
        self.output = os.dup(2)
        """A copy of standard error, which is about to be redirected to the attempt's log."""
        self.tidy: Callable[[], object] = lambda: None
        self._job, self._variables = job, dict(os.environ)
        # The guard moves the temporary folder into the scratch folder, which `tidy` removes.
        self._temporary = tempfile.gettempdir()
        self._codes: queue.SimpleQueue[int] = queue.SimpleQueue()
        # Landlock binds only the thread that turns it on, and later ones. This earlier one can
        # still remove the scratch folder, and start a worker that will have another.
        self._leaver = threading.Thread(target=self._leave, name="exit", daemon=True)
        self._leaver.start()

    def __call__(self, code: int) -> NoReturn:
        self._codes.put(code)
        self._leaver.join()
        os._exit(1)

    def _leave(self) -> NoReturn:
        code = self._codes.get()
        with contextlib.suppress(Exception):
            self.tidy()
        if code != STALLED_EXIT_CODE:
            os._exit(code)
        # The same process goes on, so no launcher, torchrun or scheduler sees anything end.
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        with tempfile.TemporaryFile(dir=self._temporary) as file:
            os.pwrite(file.fileno(), self._job, 0)
            for stream in (1, 2):
                os.dup2(self.output, stream)
            # C libraries leave sockets and devices open across `exec`.
            for descriptor in (n for n in map(int, os.listdir("/dev/fd")) if n > 2):
                with contextlib.suppress(OSError):
                    os.set_inheritable(descriptor, descriptor == file.fileno())
            variables = self._variables | {CHANNEL_VARIABLE: str(file.fileno())}
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)

"""A real Iris cluster on this machine's loopback, in a process of its own."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Self

import psutil

from pinfold.backends import SchedulerError
from pinfold.backends.bundle import STANDALONE
from pinfold.spec.job import TUNING_VARIABLES
from pinfold.spec.secrets import is_secret_name
from pinfold.store.documents import Document

_CLOSING_SECONDS = 5.0


class LocalCluster:
    def __init__(self, python: Path, workers: int) -> None:
        # Tasks inherit this environment. What a job needs must come with the job, as elsewhere.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (is_secret_name(name) or name.startswith((*TUNING_VARIABLES, "IRIS_")))
        }
        with tempfile.TemporaryFile() as errors:
            self._process = subprocess.Popen(
                [python, "-P", STANDALONE / "iris_cluster.py", str(workers)],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
            url = self._process.stdout.readline().decode().strip() if self._process.stdout else ""
            if not url:
                errors.seek(0)
                why = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise SchedulerError(f"The local Iris cluster did not start: {why}")
        started = psutil.Process(self._process.pid).create_time()
        self.address: Document = {"url": url, "pid": self._process.pid, "started": started}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.stdin and self._process.stdout:
            self._process.stdin.close()
            if self._process.stdout.readline() != b"busy\n":
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_CLOSING_SECONDS)

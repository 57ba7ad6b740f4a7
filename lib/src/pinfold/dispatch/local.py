"""The local back end: a worker is a child process that cannot outlive its launcher."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile

from pinfold.spec.job import Job


class LocalWorker:
    def __init__(self, job: Job) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  (closed in `close`)
        # The worker watches its standard input, which closes however this process ends. A session
        # of its own keeps the terminal's Ctrl-C from reaching it in the middle of a save.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pinfold.train"],
            stdin=subprocess.PIPE,
            stdout=self._errors,
            stderr=self._errors,
            start_new_session=True,
        )
        if self._process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(json.dumps(job.to_dict()).encode() + b"\n")
                self._process.stdin.flush()

    def wait(self, seconds: float) -> int | None:
        """The exit code, or None if the worker is still running after that long."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def stop(self) -> None:
        """Ask for a checkpoint and an exit after the current step."""
        self._process.terminate()

    def close(self) -> str:
        """End the worker and all that it started. Returns why it failed, if it did."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        code = self._process.wait()
        if self._process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()
        with self._errors as errors:
            errors.seek(0)
            said = errors.read().decode(errors="replace").strip().rsplit("\n", 1)[-1]
        if code == -signal.SIGKILL:
            return "The worker was killed (SIGKILL). If memory ran out, lower --microbatch."
        if code < 0:
            return f"The worker died of {signal.Signals(-code).name}."
        return said or f"The worker exited with code {code}."

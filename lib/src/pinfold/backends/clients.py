"""A scheduler's client, in an environment and a process of its own.

The client must keep up with the cluster, while an experiment must never change. So no lock has it.
"""

import contextlib
import datetime
import json
import logging
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pinfold.backends import SchedulerError
from pinfold.backends.bundle import STANDALONE
from pinfold.project.packages.installing import cached_environment
from pinfold.spec.errors import InputError
from pinfold.tools import uv, uv_reason

_CLOSING_SECONDS = 10.0
_log = logging.getLogger(__name__)


class Client:
    """A handle on the process that runs a scheduler's client.

    `requirements` start with the client's own package. `section` names the back end, as in `iris`.
    `calls` is the file that runs in that process.
    """

    def __init__(self, section: str, requirements: list[str], calls: Path) -> None:
        self._section = section
        self._calls = calls
        self._requirements = requirements
        self._process: subprocess.Popen[str] | None = None
        self._resources = contextlib.ExitStack()

    @property
    def python(self) -> Path:
        # An unpinned client is the newest release, which is looked up once a day.
        day = [] if "==" in self._requirements[0] else [str(datetime.date.today())]
        try:
            return cached_environment([*self._requirements, *day], self._install)
        except InputError as error:  # There is no uv.
            raise SchedulerError(str(error)) from None

    def problems(self) -> Iterator[str]:
        try:
            self.python  # noqa: B018  (it installs)
        except SchedulerError as error:
            yield str(error)

    def call(self, method: str, *arguments: object) -> Any:
        process = self._process = self._process or self._start()
        line = ""
        try:
            if process.stdin and process.stdout:
                request = json.dumps({"method": method, "arguments": arguments})
                with contextlib.suppress(BrokenPipeError):
                    print(request, file=process.stdin, flush=True)
                line = process.stdout.readline()
        except BaseException:  # Its answer would be taken for that of the next call.
            process.kill()
            self.close()
            raise
        answer = json.loads(line) if line else {"error": f"its client ended. {self._last_words()}"}
        if error := answer.get("error"):
            if error.startswith(("ImportError", "ModuleNotFoundError", "AttributeError")):
                error += f". This harness cannot use {self._name}: change {self._section}.version."
            raise SchedulerError(f"{self._section.title()}: {error}")
        return answer["value"]

    def close(self) -> None:
        if process := self._process:
            try:
                process.communicate(timeout=_CLOSING_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
        self._process = None
        self._resources.close()

    def _start(self) -> subprocess.Popen[str]:
        self._errors = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        return subprocess.Popen(
            [self.python, STANDALONE / "serve.py", self._calls],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            start_new_session=True,  # Out of the reach of Ctrl-C, after which jobs are cancelled.
        )

    def _last_words(self) -> str:
        self._errors.seek(0)
        text: str = self._errors.read().decode(errors="replace")
        self.close()
        return text.strip().rpartition("\n")[2]

    def _install(self, folder: Path, environment: Path) -> None:
        _log.info("Installing %s, the scheduler's client, apart from the experiment", self._name)
        result = uv(folder, "pip", "install", "--python", str(environment), *self._requirements)
        if result.returncode:
            raise SchedulerError(
                f"{self._name} could not be installed: {uv_reason(result.stderr)} Set "
                f"{self._section}.version in the profile to one that the index has."
            )

    @property
    def _name(self) -> str:
        return self._requirements[0]


@contextlib.contextmanager
def on_disk(files: Mapping[str, bytes]) -> Iterator[str]:
    """Yield a temporary folder that holds the files, for the client to read."""
    with tempfile.TemporaryDirectory(prefix="pinfold-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield folder

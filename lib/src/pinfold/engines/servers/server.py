"""An inference server's process, and requests to it."""

import contextlib
import http.client
import json
import secrets
import socket
import subprocess
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.spec.terminal import escape_controls
from pinfold.store.outages import seconds_in

HOST = "127.0.0.1"
PATIENCE_VARIABLE = "PINFOLD_SERVER_PATIENCE"
_PATIENCE_SECONDS = 1200
"""How long a server may take to start, and then to send anything, before it counts as hung."""
_LOG_LINES = 20
_TIED_TO_US = 'exec 3<&0; (read -r _ <&3; kill -s KILL 0) & exec "$@" </dev/null'
"""A shell line that ends the server's process group once our end of its input closes.

That also happens if this process is killed.
"""


class Server:
    """A server on a free port of the loopback address, which answers only to its own random key."""

    def __init__(
        self, name: str, command: Sequence[str], variables: Mapping[str, str], key_variable: str
    ) -> None:
        """Start `command` with exactly these variables, and wait until it is ready."""
        self._name, self._key = name, secrets.token_hex()
        self._patience = seconds_in(PATIENCE_VARIABLE, _PATIENCE_SECONDS)
        self._log = tempfile.NamedTemporaryFile(prefix="pinfold-server-")  # noqa: SIM115
        with socket.create_server((HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        address = ["--host", HOST, "--port", str(self._port)]
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _TIED_TO_US, name, *command, *address],
            env={**variables, key_variable: self._key},
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.close = weakref.finalize(self, self._process.communicate)
        try:
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise

    def post(self, path: str, request: Mapping[str, Any]) -> Any:
        with self._response(path, request) as response:
            return json.load(response)

    def stream(self, path: str, request: Mapping[str, Any]) -> Iterator[Any]:
        """Yield the server's events. Closing the iterator cancels the request."""
        with self._response(path, {**request, "stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                        raise self.failure(f"reported {event['error']}")
                    yield event

    def failure(self, what: str) -> PinfoldError:
        """Return an error that says what the server did, with the end of its log."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._process.wait(0.5)
            what = f"died of signal {-code}" if code < 0 else f"exited with code {code}"
        lines = Path(self._log.name).read_text(errors="replace").splitlines()[-_LOG_LINES:]
        log = "\n".join(f"  {line.replace(self._key, '...')[:300]}" for line in lines)
        message = f"The {self._name} server {what}. Its log ends:\n{log}"
        return PinfoldError(escape_controls(message))

    @contextlib.contextmanager
    def _response(self, path: str, request: Mapping[str, Any]) -> Iterator[Any]:
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        try:
            with self._connection(self._patience) as connection:
                connection.request("POST", path, json.dumps(request), headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        why = response.read(500).decode(errors="replace")
                        raise self.failure(f"refused a request, with {response.status} {why}")
                    yield response
        except TimeoutError:
            raise self._hung() from None
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            raise self.failure(f"broke off a reply ({describe_error(error)})") from None

    def _connection(self, timeout: float) -> contextlib.closing[http.client.HTTPConnection]:
        # Unlike the usual clients, this one takes no proxy from the environment.
        return contextlib.closing(http.client.HTTPConnection(HOST, self._port, timeout=timeout))

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._patience
        while self._process.poll() is None:
            with contextlib.suppress(OSError), self._connection(5) as connection:
                connection.request("GET", "/health")
                if connection.getresponse().status == 200:
                    return
            if time.monotonic() > deadline:
                raise self._hung()
            time.sleep(0.05)
        raise self.failure("did not start")

    def _hung(self) -> PinfoldError:
        return self.failure(
            f"hangs: it has sent nothing for {self._patience:g} s, which {PATIENCE_VARIABLE} sets"
        )

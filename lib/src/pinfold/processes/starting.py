"""Starting a process through a fork server, or afresh where there is none or it fails."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from pinfold.processes import messages
from pinfold.processes.serving import Settings


@dataclass(frozen=True)
class Program:
    """A Python program that calls `serve_if_asked`, with its whole environment."""

    arguments: Sequence[str]
    """The interpreter's arguments, as in `["-m", "pinfold.worker"]`."""
    environment: Mapping[str, str]
    python: str | None = None
    """Another interpreter than this one. It must start in an empty folder, as 3.10 has no `-P`."""

    def run(self, descriptors: Sequence[int], **options: Any) -> subprocess.Popen[bytes]:
        """Start the program with these descriptors: three streams, the channel, then any others."""
        stdin, stdout, stderr, channel, *others = descriptors
        return subprocess.Popen(
            [*([self.python] if self.python else [sys.executable, "-P"]), *self.arguments],
            env={**self.environment, messages.CHANNEL_VARIABLE: str(channel)},
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[channel, *others],
            # A session of its own keeps the terminal's Ctrl-C away, and lets us kill its children.
            start_new_session=True,
            **options,
        )


@contextlib.contextmanager
def channel_with(content: bytes) -> Iterator[IO[bytes]]:
    """Yield a nameless file with this content. Unlike a pipe, it never makes its writer wait."""
    with tempfile.TemporaryFile() as file:
        os.pwrite(file.fileno(), content, 0)
        yield file


class ForkServer:
    """A client's connection to a fork server. The server ends once no client has one."""

    def __init__(
        self, program: Program, control: socket.socket, process: subprocess.Popen[bytes] | None
    ) -> None:
        self.program = program
        self.process = process
        """The server's process, or None if another client started it."""
        self.is_spent = False
        """Whether the server has ended, or cannot fork and has been given its one piece of work."""
        self._control = control
        self._owner = os.getpid()

    @classmethod
    def start(
        cls, program: Program, warm_up: bytes, name: str | None = None, idle_seconds: float = 0
    ) -> "ForkServer":
        """Start a server, without waiting for the imports that `warm_up` tells it to do.

        With a `name`, other clients can `find` the server until it has been idle for
        `idle_seconds`.
        """
        control, server_end = messages.socket_pair()
        settings = Settings(
            server_end.fileno(), name and messages.ADDRESS_PREFIX + name, idle_seconds
        )
        variables = {**program.environment, messages.SERVER_VARIABLE: json.dumps(settings)}
        with server_end, channel_with(warm_up) as channel:
            descriptors = [*[subprocess.DEVNULL] * 3, channel.fileno(), server_end.fileno()]
            return cls(program, control, Program(program.arguments, variables).run(descriptors))

    @classmethod
    def find(cls, program: Program, name: str) -> "ForkServer | None":
        """Connect to this user's server of that name, if one is running."""
        control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        is_connected = control.connect_ex(messages.ADDRESS_PREFIX + name) == 0
        if is_connected and messages.is_same_user(control):
            return cls(program, control, None)
        control.close()
        return None

    def request(
        self, program: Program, folder: str, descriptors: Sequence[int]
    ) -> socket.socket | None:
        """Ask for a process, and return the socket with the replies, or None if there is none."""
        before, after = self.program.environment, program.environment
        changes = {n: after.get(n) for n in {*before, *after} if before.get(n) != after.get(n)}
        is_from_parent = self.process is not None and self._owner == os.getpid()
        request = {"folder": folder, "variables": changes, "is_from_parent": is_from_parent}
        text = json.dumps(request).encode()
        if self.is_spent or len(text) > messages.MOST_BYTES:
            return None
        replies, server_end = messages.socket_pair()
        try:
            with server_end:
                socket.send_fds(self._control, [text], [server_end.fileno(), *descriptors])
        except OSError:
            self.is_spent = True
            replies.close()
            return None
        self.is_spent = sys.platform != "linux"
        return replies

    def close(self, at_once: bool = False) -> None:
        """Disconnect. `at_once` also kills a server that has no child, without its idle time."""
        self._control.close()
        if at_once and self.process:
            self.process.kill()
            self.process.wait()


class Child:
    """A process that leads a session of its own, and whose standard input closes when we end."""

    def __init__(
        self,
        program: Program,
        channel: int,
        output: tuple[int, int] = (1, 2),
        folder: str | None = None,
        server: ForkServer | None = None,
    ) -> None:
        self.returncode: int | None = None
        self._program, self._server = program, server
        self._folder = folder or os.getcwd()
        self._pid: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        lifeline, self._lifeline = os.pipe()
        self._descriptors = [lifeline, *map(os.dup, (*output, channel))]
        """The process's streams and channel, kept open to start it afresh if the server fails."""
        self._replies = server.request(program, self._folder, self._descriptors) if server else None
        if not self._replies:
            self._start_afresh()

    def poll(self) -> int | None:
        """Return the exit code, or None while the process runs or has yet to be forked."""
        while self.returncode is None and self._replies and wait_for_any([self], 0):
            self._read_reply(self._replies)
        if self.returncode is None and self._process:
            self.returncode = self._process.poll()
        return self.returncode

    def wait(self, seconds: float | None = None) -> int | None:
        """Return the exit code, or None if the process still runs after these seconds."""
        while self.poll() is None and self._replies:
            if not wait_for_any([self], seconds):
                return None
        if self.returncode is None and self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.returncode = self._process.wait(seconds)
        return self.returncode

    def wait_until_started(self) -> None:
        """Wait until the process exists. Until then we hold its end of the channel open."""
        while self._replies and not self._pid:
            self._read_reply(self._replies)

    def send_signal(self, number: int) -> None:
        """Signal the process, or cancel its request if it has yet to be forked."""
        if self.poll() is None and not self._withdraw(number) and self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def close(self) -> None:
        """Kill the process and all that it has started, and wait until it has ended."""
        self.poll()
        if not self._withdraw(signal.SIGKILL) and self._pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
            self.wait()
        self._close_replies()
        self._close_descriptors()
        if self._lifeline >= 0:
            os.close(self._lifeline)
            self._lifeline = -1

    @property
    def replies(self) -> socket.socket | None:
        """The socket that becomes readable when there is news of a forked process."""
        return self._replies

    def _withdraw(self, number: int) -> bool:
        """Take back a request that has not been answered, as if this signal had ended it."""
        if self._pid or not self._replies:
            return False
        # From here on a reply cannot be sent, so it has either arrived or never will.
        self._replies.shutdown(socket.SHUT_RD)
        if reply := self._replies.recv(messages.NUMBER.size):
            self._note_process(messages.NUMBER.unpack(reply)[0])
            return False
        self.returncode = -number
        self._close_replies()
        return True

    def _read_reply(self, replies: socket.socket) -> None:
        reply = replies.recv(messages.NUMBER.size)
        if reply and self._pid:
            (self.returncode,) = messages.NUMBER.unpack(reply)
        elif reply:
            self._note_process(messages.NUMBER.unpack(reply)[0])
        elif self._pid:
            # Its server is gone, so nobody can tell us how it ends.
            self.returncode = -signal.SIGKILL
        else:
            self._close_replies()
            if self._server:
                self._server.is_spent = True
            self._start_afresh()

    def _note_process(self, pid: int) -> None:
        self._pid = pid
        self._close_descriptors()
        if self._server and self._server.process and self._server.process.pid == pid:
            self._process, self._server.is_spent = self._server.process, True
            self._close_replies()

    def _start_afresh(self) -> None:
        self._process = self._program.run(self._descriptors, cwd=self._folder)
        self._pid = self._process.pid
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _close_replies(self) -> None:
        if self._replies:
            self._replies.close()
        self._replies = None


def wait_for_any(children: Sequence[Child], seconds: float | None) -> bool:
    """Wait until there is news of one of these forked processes. Return whether there is."""
    poller = select.poll()
    for replies in filter(None, (child.replies for child in children)):
        poller.register(replies, select.POLLIN)
    return bool(poller.poll(None if seconds is None else 1000 * seconds))

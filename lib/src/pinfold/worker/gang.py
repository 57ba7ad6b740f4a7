"""The ranks of one job, each joined to rank 0 by a socket.

The socket carries rank 0's decisions, and the other ranks' signals and errors. It closes when a
process dies, so a dead rank is known at once, where a collective would wait for it forever.
"""

import contextlib
import json
import os
import queue
import socket
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import HOST_VARIABLE, RANK_DIED, Placement
from pinfold.store.documents import Document, read_document, write_document
from pinfold.store.runs import NodeFolder
from pinfold.worker.ranks import Ranks

_JOIN_SECONDS = 1800.0
"""The timeout for joining. Hosts start together, but each installs the lock at its own pace."""
_GREETING_SECONDS = 10.0
_UNREACHABLE_SECONDS = 180.0
_LEAVE_SECONDS = 30.0
_REPUBLISH_SECONDS = 30.0
"""How often rank 0 writes its address anew, which shows that it is still there."""
_SILENCE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
"""TCP keepalive settings: a host that loses power closes no socket, so it is dead after 90 s."""


class Link:
    """A connection between two ranks, which carries lines of JSON both ways."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._lines = connection.makefile("rb")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _SILENCE.keys() & vars(socket).keys():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _SILENCE[name])

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):  # Whoever reads this link reports its end.
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, limit: int = -1) -> Document | None:
        """Return the next message, or None once the other side is gone or sends something else."""
        with contextlib.suppress(OSError, ValueError):
            if isinstance(message := json.loads(self._lines.readline(limit)), dict):
                return message
        return None


class Gang(Ranks):
    """Rank 0's connections to the other ranks. With one rank it has none, and costs nothing."""

    def __init__(self, on_signal: Callable[[int], object]) -> None:
        self.hosts = [socket.gethostname()]
        self.on_failure: Callable[[str, bool], object] = lambda *_: None
        """A callback for the first rank that fails, with its error and whether it died.

        It is called once, from another thread.
        """
        self._on_signal = on_signal
        self._links: dict[int, Link] = {}
        self._watchers: list[threading.Thread] = []
        self._replies: dict[int, queue.Queue[None]] = {}
        self._ending = threading.Lock()

    def gather(self, folder: NodeFolder, placement: Placement) -> None:
        """Publish our address in the store, and wait for every other rank to call."""
        if placement.ranks == 1:
            return
        host, password = os.environ.get(HOST_VARIABLE) or socket.gethostname(), uuid.uuid4().hex
        self._held = _hold_port(host)
        port = self._held.getsockname()[1]
        self.coordinator = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        notice, hosts = folder.gang(placement.gang), {0: socket.gethostname()}
        deadline = time.monotonic() + _JOIN_SECONDS
        with _bound(host) as server:
            server.listen(placement.ranks)
            server.settimeout(1)
            address = {"host": host, "port": server.getsockname()[1], "password": password}
            published = 0.0
            while missing := sorted(set(range(placement.ranks)) - set(hosts)):
                if time.monotonic() > deadline:
                    raise PinfoldError(
                        f"Rank {missing[0]} did not join within {_JOIN_SECONDS / 60:.0f} minutes. "
                        f"Check that the scheduler could start it, and that it sees the store and "
                        f"can reach {host}."
                    )
                if time.time() > published + _REPUBLISH_SECONDS:
                    write_document(notice, address | {"time": (published := time.time())})
                with contextlib.suppress(TimeoutError):
                    link = Link(server.accept()[0])
                    link.socket.settimeout(_GREETING_SECONDS)
                    hello = link.receive(limit=4096) or {}
                    if hello.get("password") == password and hello.get("rank") in missing:
                        link.socket.settimeout(None)
                        link.send(welcome=True)
                        self._links[hello["rank"]], hosts[hello["rank"]] = link, hello["host"]
        notice.remove()
        self.hosts = [hosts[rank] for rank in sorted(hosts)]

    def watch(self) -> None:
        for rank, link in self._links.items():
            self._replies[rank] = queue.Queue()
            self._watchers.append(threading.Thread(target=self._watch, args=(rank, link)))
            self._watchers[-1].start()

    def meet(self) -> None:
        for replies in self._replies.values():
            replies.get()

    def _share(self, value: Any) -> Any:
        for link in self._links.values():
            link.send(value=value)
        return value

    def await_cause(self) -> None:
        """Give the watchers time to report a rank's death, which may have caused our own error."""
        if self._links:
            time.sleep(2)
        self._ending.acquire(blocking=False)

    def dismiss(self, exit_code: int) -> None:
        """End the other ranks first, since JAX aborts a rank whose coordinator has gone."""
        self._ending.acquire(blocking=False)
        if not self._watchers:
            self.watch()
        self.tell_to_exit(exit_code)
        for watcher in self._watchers:
            watcher.join(_LEAVE_SECONDS)

    def tell_to_exit(self, exit_code: int) -> None:
        for link in self._links.values():
            link.send(exit=exit_code)

    def _watch(self, rank: int, link: Link) -> None:
        while (message := link.receive()) and "error" not in message:
            if "signal" in message:
                self._on_signal(message["signal"])
            else:
                self._replies[rank].put(None)
        if self._ending.acquire(blocking=False):
            cause = message["error"] if message else RANK_DIED
            self.on_failure(f"Rank {rank} on {self.hosts[rank]}: {cause}", message is None)


def join(folder: NodeFolder, placement: Placement, rank: int) -> Link:
    """Connect another rank to rank 0.

    The address in the store may date from before a restart, so each try reads it again.
    """
    deadline = time.monotonic() + _JOIN_SECONDS
    why = "it never published its address in the store"
    first_failures: dict[str, float] = {}
    while time.monotonic() < deadline:
        if notice := read_document(folder.gang(placement.gang), ["host", "port", "password"]):
            address = (notice["host"], notice["port"])
            try:
                link = Link(socket.create_connection(address, _GREETING_SECONDS))
                link.send(rank=rank, host=socket.gethostname(), password=notice["password"])
                if link.receive(limit=4096) == {"welcome": True}:
                    link.socket.settimeout(None)
                    return link
            except OSError as error:
                why = f"{notice['host']}:{notice['port']}: {error}"
                # A dead rank 0 may be replaced, but no route to a live one will turn up.
                first = first_failures.setdefault(notice["password"], notice.get("time", 0))
                if notice.get("time", 0) > first + _UNREACHABLE_SECONDS:
                    break
        time.sleep(0.5)
    raise PinfoldError(f"Could not reach rank 0: {why}.")


def _bound(host: str) -> socket.socket:
    """Return a socket on a port that the kernel picks, so that no other run on this host has it."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.bind((host if host.startswith("127.") else "", 0))
    return bound


def _hold_port(host: str) -> socket.socket:
    """Reserve a port that the framework may listen on, and the kernel will offer to nobody else."""
    held = _bound(host)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        held.setsockopt(socket.SOL_SOCKET, option, 1)
    return held

"""The fork server: a program that does its imports once, and forks for each piece of work.

It does no work itself, so every child starts from the same state.
"""

import atexit
import contextlib
import gc
import json
import os
import selectors
import signal
import socket
import stat
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from pinfold.processes import messages

_spared: list[object] = []
"""Keeps a child's modules and import hooks from being freed as it exits."""


class Settings(NamedTuple):
    control: int
    """The descriptor of the socket to the client that started the server."""
    address: str | None
    """The address at which later clients may connect."""
    idle_seconds: float
    """How long the server waits for a later client, once it has no client and no child."""


def take_channel() -> int | None:
    """Return the descriptor from which this process reads what to do, if it was given one."""
    if not (descriptor := os.environ.pop(messages.CHANNEL_VARIABLE, None)):
        return None
    os.set_inheritable(int(descriptor), False)
    return int(descriptor)


def serve_if_asked(warm_up: Callable[[BinaryIO], object]) -> None:
    """Become a fork server, if this process was started as one. Call it before any thread starts.

    `warm_up` reads from the server's channel what to import. This returns only in a process that
    is to do work, which then stands as if it had been started afresh.
    """
    if not (text := os.environ.pop(messages.SERVER_VARIABLE, None)):
        return
    settings = Settings(*json.loads(text))
    control = socket.socket(fileno=settings.control)
    control.set_inheritable(False)
    with open(take_channel() or 0, "rb") as channel:
        # If this fails, the server ends. Its clients start afresh, and fail where there is a log.
        warm_up(channel)
    if can_fork():
        _Server(control, settings).serve()
        return
    # This process is still warm, so it does the first piece of work itself.
    with control:
        request, descriptors = _receive(control)
    if not request or not request["is_from_parent"]:  # Only its parent can wait for it.
        os._exit(0)
    with socket.socket(fileno=descriptors[0]) as replies:
        replies.send(messages.NUMBER.pack(os.getpid()))
    _become(request, descriptors[1:])


def can_fork() -> bool:
    """Return whether a copy of this process would work as the original does.

    macOS's system libraries, and the drivers of GPUs and TPUs, do not survive a fork. Nor does a
    Python thread. The native threads that importing starts do no harm: OpenBLAS and jemalloc
    register handlers for a fork, and Polars' one thread only deletes the files that it has spilled.
    """
    return sys.platform == "linux" and threading.active_count() == 1 and not _has_device_open()


def _has_device_open() -> bool:
    harmless = {os.stat(path).st_rdev for path in (os.devnull, "/dev/urandom", "/dev/random")}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own descriptor is already closed.
            status = os.fstat(descriptor)
            if stat.S_ISCHR(status.st_mode) and status.st_rdev not in harmless:
                return True
    return False


class _Server:
    def __init__(self, control: socket.socket, settings: Settings) -> None:
        self._clients = {control}
        self._replies: dict[int, socket.socket] = {}
        """Maps each live child's id to the socket on which its exit code is awaited."""
        self._listener = _listen(settings.address) if settings.address else None
        self._idle_seconds = settings.idle_seconds if self._listener else 0.0
        self._ended, self._signals = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        for watched in filter(None, (control, self._listener, self._ended)):
            self._selector.register(watched, selectors.EVENT_READ)

    def serve(self) -> None:
        """Return in each child. The server itself exits once it is idle."""
        self._signals.setblocking(False)
        signal.set_wakeup_fd(self._signals.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        sys.stdout.flush()
        sys.stderr.flush()
        os.chdir("/")  # The folder that the server started in may be deleted while it waits.
        # A child's garbage collector would otherwise write to, and so copy, every inherited page.
        gc.freeze()
        atexit.register(_spare_at_exit, set(sys.modules) - {"sys", "builtins", "__main__"})
        last_busy = time.monotonic()
        while True:
            if is_busy := bool(self._clients or self._replies):
                last_busy = time.monotonic()
            elif time.monotonic() >= last_busy + self._idle_seconds:
                os._exit(0)
            timeout = None if is_busy else last_busy + self._idle_seconds - time.monotonic()
            for key, _ in self._selector.select(timeout):
                if key.fileobj is self._ended:
                    self._report_exits()
                elif key.fileobj is self._listener:
                    self._accept(key.fileobj)
                elif isinstance(key.fileobj, socket.socket) and self._answer(key.fileobj):
                    return
            if is_busy:
                last_busy = time.monotonic()

    def _accept(self, listener: socket.socket) -> None:
        client = listener.accept()[0]
        if messages.is_same_user(client):
            self._clients.add(client)
            self._selector.register(client, selectors.EVENT_READ)
        else:
            client.close()

    def _answer(self, client: socket.socket) -> bool:
        """Fork for a client's request. Return whether this is the child."""
        request, descriptors = _receive(client)
        if not request:
            self._clients.remove(client)
            self._selector.unregister(client)
            client.close()
            return False
        replies = socket.socket(fileno=descriptors[0])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Native threads are safe: see `can_fork`.
            child = os.fork()
        if child:
            self._replies[child] = replies
            for descriptor in descriptors[1:]:
                os.close(descriptor)
            return False
        self._close_in_child()
        # Do this before replying, so that a client which knows the id can signal the whole group.
        os.setsid()
        try:
            with replies:
                replies.send(messages.NUMBER.pack(os.getpid()))
        except OSError:  # The client has withdrawn its request.
            os._exit(1)
        _become(request, descriptors[1:])
        return True

    def _report_exits(self) -> None:
        self._ended.recv(4096)
        for child in list(self._replies):
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                with self._replies.pop(child) as replies, contextlib.suppress(OSError):
                    replies.send(messages.NUMBER.pack(os.waitstatus_to_exitcode(status)))

    def _close_in_child(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._selector.close()
        server_sockets = (self._listener, self._ended, self._signals)
        for connection in filter(None, (*self._clients, *self._replies.values(), *server_sockets)):
            connection.close()


def _spare_at_exit(inherited: set[str]) -> None:
    """Have Python tear down only the child's own modules at exit, which closes their files.

    Tearing down the server's modules too would copy their memory, and take longer than most
    functions do.
    """
    # At exit, Python empties each module in `sys.modules` that something else still refers to.
    _spared.extend([*sys.modules.values(), *sys.meta_path])
    for name in inherited:
        sys.modules.pop(name, None)


def _listen(address: str) -> socket.socket | None:
    """Return a socket that listens at an address, or None if another server has that address."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        listener.bind(address)
    except OSError:
        listener.close()
        return None
    listener.listen()
    return listener


def _receive(client: socket.socket) -> tuple[dict[str, Any] | None, list[int]]:
    """Return a request and its descriptors, or None if the client has gone."""
    with contextlib.suppress(ConnectionError):
        text, descriptors, _, _ = socket.recv_fds(client, messages.MOST_BYTES, messages.DESCRIPTORS)
        if text:
            return json.loads(text), descriptors
    return None, []


def _become(request: dict[str, Any], descriptors: list[int]) -> None:
    """Take on the requested streams, folder and environment variables."""
    *streams, channel = descriptors
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    for name, value in request["variables"].items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    os.environ[messages.CHANNEL_VARIABLE] = str(channel)
    tempfile.tempdir = None  # The cached value came from the server's environment variables.

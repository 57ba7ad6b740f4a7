"""The right to write a run: a lease that one process holds, and that ends when it dies.

Claims are numbered files, and a number can be created only once, so two processes that both find
the last holder dead cannot both take over. A holder on this machine is dead as soon as its
process is; one elsewhere, once it has not renewed its claim for `LEASE_SECONDS`.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

import psutil

from pinfold.spec.errors import PinfoldError
from pinfold.store.documents import (
    NewerFormatError,
    UnreadableError,
    encode,
    read_as,
    write_document,
)
from pinfold.store.location import Location
from pinfold.store.processes import is_running
from pinfold.store.records import ClaimRecord

LEASE_SECONDS = 90.0
_RENEW_SECONDS = 15.0
_UNREADABLE_GRACE_SECONDS = 2.0
_PROGRAM_STARTED = time.time()


class ClaimLostError(PinfoldError):
    """The holder stalled past its lease, and another process took the run over."""


class Claim:
    def __init__(self, folder: Location, number: int) -> None:
        self._folder = folder
        self._number = number
        self._renewed = time.time()
        self._lock = threading.Lock()
        self._released = threading.Event()

    @classmethod
    def acquire(cls, folder: Location) -> "Claim | None":
        """Take the claim, or return None if a live process has it."""
        number = _last_number(folder)
        if number and _live_holder(folder / str(number)):
            return None
        claim = cls(folder, number + 1)
        content = encode(claim._describe())
        # A request that is retried after its answer was lost finds the file that it created.
        if not (claim._file.create(content) or _holds(claim._file, content)):
            return None
        # A holder that woke and renewed just before we wrote has not seen us, and would go on.
        if number and _live_holder(folder / str(number), grace=0):
            claim._file.remove()
            return None
        return claim

    def keep_alive(self, on_lost: Callable[[], object]) -> None:
        """Renew the claim in the background until it is released."""

        def renew_forever() -> None:
            while not self._released.wait(_RENEW_SECONDS):
                try:
                    self._renew()
                except ClaimLostError:
                    on_lost()
                except Exception:
                    # The store may be back by the next try; `confirm` guards writes meanwhile.
                    continue

        threading.Thread(target=renew_forever, name="claim", daemon=True).start()

    def confirm(self) -> None:
        """Raise if another process took over while this one stalled. Call this before a write."""
        if time.time() - self._renewed > 2 * _RENEW_SECONDS:
            self._renew()

    def release(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._released.set()
            write_document(self._file, self._describe())

    @property
    def _file(self) -> Location:
        return self._folder / str(self._number)

    def _renew(self) -> None:
        with self._lock:
            now = time.time()
            write_document(self._file, self._describe())
            if _last_number(self._folder) > self._number:
                raise ClaimLostError("Another process has taken this run over.")
            self._renewed = now

    def _describe(self) -> ClaimRecord:
        return {
            "machine": _machine(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "renewed": time.time(),
            "released": self._released.is_set(),
        }


def holder(folder: Location) -> ClaimRecord | None:
    """Return the claim's record, with its `machine` and `pid`, if a live process holds it."""
    number = _last_number(folder)
    return _live_holder(folder / str(number)) if number else None


def _holds(file: Location, content: bytes) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return not file.local and file.read() == content
    return False


def _last_number(folder: Location) -> int:
    return max((int(name) for name in folder.names() if name.isdecimal()), default=0)


def _live_holder(file: Location, grace: float = _UNREADABLE_GRACE_SECONDS) -> ClaimRecord | None:
    # A claim is empty between its creation and its first write; if it stays so, its maker died.
    deadline = time.monotonic() + grace
    while True:
        try:
            claim = read_as(ClaimRecord, file)
            return claim if claim and _is_alive(claim) else None
        except NewerFormatError:
            raise  # Its holder may well be alive.
        except (UnreadableError, ValueError, OverflowError):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.05)


def _is_alive(claim: ClaimRecord) -> bool:
    if claim["released"]:
        return False
    fresh = bool(time.time() - claim["renewed"] < LEASE_SECONDS)
    if claim["machine"] != _machine():
        return fresh
    if claim["pid"] == os.getpid() and claim["renewed"] < _PROGRAM_STARTED:
        return False  # This process made the claim before it restarted in place.
    # The start time matters only for a suspended holder, and moves when the clock is set.
    return is_running(claim, whatever_its_start=fresh)


def _machine() -> str:
    """Return a name for this host and its PID namespace: containers may share a host name."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()

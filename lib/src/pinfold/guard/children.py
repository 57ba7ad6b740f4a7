"""Finding the child processes that a function has left running."""

import contextlib
import ctypes
import gc
import os
import sys
import time
from collections.abc import Iterator

import psutil

_SET_CHILD_SUBREAPER = 36
_IDLE_HELPERS = ("resource_tracker", "loky", "compile_worker", "torch_shm_manager")
"""Words in the commands of the processes that libraries keep between calls."""
_FORK_SERVER = "multiprocessing.forkserver"
_SECONDS_TO_END = 0.3
"""How long to wait for children to exit, since a closed or dropped pool takes a moment."""


def adopt_orphans() -> None:
    """Keep a process among our descendants even if its parent has ended, as after `program &`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def end_children() -> list[str]:
    """Kill the child processes that are still at work, and return their names."""
    if not _has_children():
        return []
    gc.collect()
    deadline = time.monotonic() + _SECONDS_TO_END
    while (running := dict(_running(psutil.Process()))) and time.monotonic() < deadline:
        time.sleep(0.01)
    for process in running:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return sorted(set(running.values()))


def _has_children() -> bool:
    """Return whether this process has children, without psutil's scan of every process."""
    try:
        if sys.platform == "linux":
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _running(parent: psutil.Process) -> Iterator[tuple[psutil.Process, str]]:
    for child in parent.children():
        with contextlib.suppress(psutil.Error):
            command = " ".join(child.cmdline())
            if child.status() == psutil.STATUS_ZOMBIE or any(w in command for w in _IDLE_HELPERS):
                continue
            # Skip multiprocessing's fork server, but not its workers, which have the same command.
            if _FORK_SERVER not in command or parent.pid != os.getpid():
                yield child, child.name()
            yield from _running(child)

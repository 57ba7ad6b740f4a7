"""Noticing that the user wants the launcher to end, however they say it."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

import psutil

_ECHO_SECONDS = 1.0
"""Signals this close together count as one, since uv forwards what the terminal also sent us."""


class Interrupts:
    def __init__(self) -> None:
        self._times: list[float] = []
        self._runner = _uv_parent()

    @property
    def asked(self) -> bool:
        return bool(self._times) or self.urgent

    @property
    def urgent(self) -> bool:
        """Whether the user has asked twice, or has killed `uv run`, the process that they see."""
        orphaned = self._runner is not None and os.getppid() != self._runner
        return orphaned or (bool(self._times) and self._times[-1] - self._times[0] > _ECHO_SECONDS)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        signals = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it on purpose.
            signals.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            signals = []  # Only the main thread can handle signals.
        before = {
            s: signal.signal(s, lambda *_: self._times.append(time.monotonic())) for s in signals
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _uv_parent() -> int | None:
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        return int(parent.pid) if parent.name() == "uv" else None
    return None

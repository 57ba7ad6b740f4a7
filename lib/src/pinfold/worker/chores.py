"""Background threads for work that goes on beside training."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

REMOTE_POLL_SECONDS = 10.0


def repeat(action: Callable[[], object], seconds: float) -> None:
    def forever() -> None:
        while True:
            # A brief outage of the store is no reason to end the run.
            with contextlib.suppress(Exception):
                action()
            time.sleep(seconds)

    threading.Thread(target=forever, daemon=True).start()


class Background:
    """A thread that runs work in order. `check` and `wait` raise the error of the latest work."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._latest: Future[Any] | None = None

    def start[T](self, work: Callable[..., T], *arguments: object) -> Future[T]:
        self._latest = self._thread.submit(work, *arguments)
        return self._latest

    def check(self) -> bool:
        """Return whether the thread is idle, without waiting."""
        if self._latest and not self._latest.done():
            return False
        self.wait()
        return True

    def wait(self) -> None:
        if self._latest:
            self._latest.result()

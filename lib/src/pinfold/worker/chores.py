"""Chores that go on beside training."""

import contextlib
import threading
import time
from collections.abc import Callable

REMOTE_POLL_SECONDS = 10.0


def repeat(action: Callable[[], object], seconds: float) -> None:
    def forever() -> None:
        while True:
            # A store that is away for a moment is no reason to end the run.
            with contextlib.suppress(Exception):
                action()
            time.sleep(seconds)

    threading.Thread(target=forever, daemon=True).start()

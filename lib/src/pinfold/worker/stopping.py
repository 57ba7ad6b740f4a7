"""The reasons that an attempt saves and ends before its run does."""

import signal
import threading

from pinfold.store.location import Location
from pinfold.worker.chores import REMOTE_POLL_SECONDS, repeat

SIGNALS = {signal.SIGTERM: "signal", signal.SIGINT: "signal", signal.SIGUSR1: "time limit"}


class Stop(threading.Event):
    cause: str | None = None
    """The reason to stop: `request` from `launch.py stop`, or a scheduler's, from `SIGNALS`."""

    def on_signal(self, number: int) -> None:
        self.cause = self.cause or SIGNALS[signal.Signals(number)]
        self.set()

    def listen(self, request: Location) -> None:
        def check() -> None:
            if request.exists():
                self.cause = "request"
                self.set()

        for number in SIGNALS:
            signal.signal(number, lambda number, _: self.on_signal(number))
        repeat(check, 0.5 if request.local else REMOTE_POLL_SECONDS)

"""Noticing that a run has stopped making steps."""

import collections
import contextlib
import faulthandler
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pinfold.spec.durations import duration

_STALL_FACTOR = 10
"""Work has stalled only once it takes this many times the median of its kind."""
_DURATIONS_KEPT = 21
_CHECKS_PER_TIMEOUT = 20


@dataclass(eq=False)
class Watch:
    what: str
    limit: float
    usual: float | None
    is_whole: bool = True
    """Whether all of the work was timed, so that its time says how long such work usually takes."""
    waited: float = 0.0


class Watchdog:
    """A timer that raises the alarm when a step, or other work, takes far longer than usual.

    Work of a kind that has never ended may rightly take hours, so that is only reported.
    """

    def __init__(
        self,
        minutes: float | None,
        on_slow: Callable[[str | None], object],
        on_stall: Callable[[str], object],
    ) -> None:
        """Set the callbacks. `on_slow` gets a message, then None if the work ends after all."""
        self._floor = 60 * minutes if minutes else float("inf")
        self._on_slow, self._on_stall = on_slow, on_stall
        self._seconds: dict[str, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_DURATIONS_KEPT)
        )
        self._watches: list[Watch] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        ended = threading.Event()
        if self._floor < float("inf"):
            threading.Thread(target=self._run, args=(ended,), name="watchdog", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    @contextlib.contextmanager
    def watching(self, kind: str, step: int, at_least: float = 0.0) -> Iterator[Watch]:
        past, started = self._seconds[kind], time.monotonic()
        usual = statistics.median_low(past) if past else None
        limit = max(self._floor, at_least, _STALL_FACTOR * (usual or 0))
        self._watches.append(watch := Watch(f"At step {step}, its {kind}", limit, usual))
        try:
            yield watch
        finally:
            self._watches.remove(watch)
        if watch.is_whole:
            past.append(time.monotonic() - started)
        if watch.waited >= limit and usual is None:
            self._on_slow(None)

    def _run(self, ended: threading.Event) -> None:
        tick = min(1.0, self._floor / _CHECKS_PER_TIMEOUT)
        # Count in ticks, so that time for which the job was suspended does not count.
        while not ended.wait(tick):
            # This fires only if a library holds the interpreter's lock, and so this thread too.
            faulthandler.dump_traceback_later(max(60, self._floor), file=sys.__stderr__ or 2)
            for watch in list(self._watches):
                was_within, watch.waited = watch.waited < watch.limit, watch.waited + tick
                if was_within and watch.waited >= watch.limit:
                    self._raise_alarm(watch)
        faulthandler.cancel_dump_traceback_later()

    def _raise_alarm(self, watch: Watch) -> None:
        faulthandler.dump_traceback(sys.__stderr__ or 2)
        late = f"{watch.what} had not ended after {duration(watch.waited)}"
        if watch.usual is not None:
            self._on_stall(
                f"{late}, and usually takes {watch.usual:.3g} s. Its log has the stacks."
            )
            return
        with contextlib.suppress(OSError):
            self._on_slow(f"{late}. It is the first, so the run waits. Its log has the stacks.")

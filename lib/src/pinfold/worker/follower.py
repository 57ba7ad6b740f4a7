"""Every rank but rank 0: do the job's work beside rank 0, and end when it does."""

import contextlib
import faulthandler
import os
import queue
import signal
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from pinfold.runner.failures import explain
from pinfold.spec.job import INTERRUPTED_EXIT_CODE, STALLED_EXIT_CODE, Job
from pinfold.store.runs import folder_of
from pinfold.worker.gang import join
from pinfold.worker.log import logging_to
from pinfold.worker.ranks import Ranks
from pinfold.worker.stopping import SIGNALS

_ECHO_SECONDS = 0.5
"""How long a rank waits before it reports its error.

A collective fails when another rank dies, and rank 0 must hear of the death first.
"""


class Follower(Ranks):
    def __init__(self, job: Job, rank: int, leave: Callable[[int], object]) -> None:
        self.rank = rank
        self._job = job
        self._link = join(folder_of(job), job.placement, rank)
        self._decisions: queue.Queue[Any] = queue.Queue()
        self._leave = leave
        self._close_log: Callable[[], object] = lambda: None
        self._has_failed = False

    def follow(self, work: Callable[[Ranks], object]) -> NoReturn:
        job = self._job
        for number in SIGNALS:
            signal.signal(number, lambda number, _: self._link.send(signal=number))
        listener = threading.Thread(target=self._listen)
        listener.start()
        stack = contextlib.ExitStack()  # The log stays open until the process ends.
        try:
            log = folder_of(job).logs / self._share(None).format(rank=self.rank)
            self._close_log = stack.enter_context(logging_to(log, job.secrets))
            self.meet()
            work(self)
        except Exception as error:
            with contextlib.suppress(OSError):
                traceback.print_exc()
            self._has_failed = True
            time.sleep(_ECHO_SECONDS)
            self._link.send(error=explain(error, job.secrets))
        # Staying keeps the scheduler from killing rank 0 before it has written the record.
        listener.join()
        os._exit(1)

    def meet(self) -> None:
        self._link.send(done=True)

    def _share(self, value: Any) -> Any:
        return self._decisions.get()

    def _listen(self) -> None:
        while (message := self._link.receive()) and "exit" not in message:
            self._decisions.put(message["value"])
        # Exit from this thread, since the main thread may be stuck in a collective.
        code = message["exit"] if message else INTERRUPTED_EXIT_CODE
        if code == STALLED_EXIT_CODE:
            faulthandler.dump_traceback(2)
        # Then an error of ours only came of the other ranks' leaving.
        is_restart = code in (STALLED_EXIT_CODE, INTERRUPTED_EXIT_CODE)
        with contextlib.suppress(Exception):
            self._close_log()
        self._leave(1 if self._has_failed and not is_restart else code)

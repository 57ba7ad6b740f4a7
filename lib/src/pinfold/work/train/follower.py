"""Every rank but the first: do what rank 0 says, and end when it does."""

import contextlib
import os
import queue
import signal
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from pinfold.spec.job import INTERRUPTED_EXIT_CODE, RunJob
from pinfold.store.documents import Document
from pinfold.store.runs import Store
from pinfold.work.train.mirror import Mirror
from pinfold.worker.failures import explain
from pinfold.worker.gang import join
from pinfold.worker.log import logging_to
from pinfold.worker.stopping import SIGNALS


def follow(job: RunJob, rank: int, before_exit: Callable[[], object]) -> NoReturn:
    folder = Store.open(job.store).run(job.id)
    link = join(folder, job.placement, rank)
    for number in SIGNALS:
        signal.signal(number, lambda number, _: link.send(signal=number))
    calls: queue.Queue[Document] = queue.Queue()
    last_things, has_failed = [before_exit], threading.Event()

    def listen() -> None:
        while (message := link.receive()) and "exit" not in message:
            calls.put(message)
        # From this thread, since the other may be stuck in a collective.
        for action in last_things:
            with contextlib.suppress(Exception):
                action()
        os._exit(
            1 if has_failed.is_set() else message["exit"] if message else INTERRUPTED_EXIT_CODE
        )

    listener = threading.Thread(target=listen)
    listener.start()
    stack = contextlib.ExitStack()
    mirror = Mirror(job, rank, stack)
    try:
        while message := calls.get():
            if message["call"] == "log":
                (name,) = message["arguments"]
                log = logging_to(folder.logs / name.format(rank=rank), job.secrets)
                last_things.insert(0, stack.enter_context(log))
            else:
                mirror.do(message["call"], message["arguments"])
            link.send(done=True)
    except Exception as error:
        with contextlib.suppress(OSError):
            traceback.print_exc()
        has_failed.set()
        link.send(error=explain(error, job))
    # Staying keeps the scheduler from killing rank 0 before it has recorded the error.
    listener.join()
    os._exit(1)

"""The process in which a function runs. The worker stays free to watch and stop it."""

import json
import os
import pkgutil
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import BinaryIO

from pinfold.guard import children, guarding, system
from pinfold.guard.imports import ImportLimits
from pinfold.guard.order import seed_generators, sort_listings
from pinfold.processes.serving import serve_if_asked, take_channel
from pinfold.runner.order import FunctionOrder


def _die_with_worker(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _warm_up(channel: BinaryIO) -> None:
    limits, modules = json.load(channel)
    ImportLimits(**limits).apply()
    for name in modules:
        pkgutil.resolve_name(name)
    system.look_around()


def main() -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # The worker acts on the time limit's warning.
    serve_if_asked(_warm_up)
    threading.Thread(target=_die_with_worker, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    connection = Connection(take_channel() or 0)
    order: FunctionOrder = connection.recv()
    order.limits.apply()
    role = pkgutil.resolve_name(order.role)
    sys.path.insert(0, order.code)
    sort_listings()
    if order.policy:
        children.adopt_orphans()
        seed_generators("0")
        guarding.guard_this_process(order.policy)
    role(order, connection)


if __name__ == "__main__":
    main()

"""The process in which a function runs. The worker stays free to watch and stop it."""

import os
import pkgutil
import signal
import sys
import threading
from multiprocessing.connection import Connection

from pinfold.guard import children, guarding
from pinfold.guard.order import seed_generators, sort_listings
from pinfold.work.function.process import Order
from pinfold.worker.environment import restrict_imports_to


def _die_with_worker(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # The worker acts on the time limit's warning.
    threading.Thread(target=_die_with_worker, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    connection = Connection(int(sys.argv.pop()))
    os.set_inheritable(connection.fileno(), False)
    order: Order = connection.recv()
    restrict_imports_to(order.job)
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

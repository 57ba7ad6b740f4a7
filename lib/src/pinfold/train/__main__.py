"""The worker's entry: do the job on the first line of standard input, while that stays open."""

import json
import os
import signal
import sys
import threading

from pinfold.spec.job import Job
from pinfold.train.worker import work


def _die_with_launcher() -> None:
    # Not `sys.stdin`: a thread that holds its lock would crash the interpreter at exit.
    while os.read(0, 1024):
        pass
    os.killpg(0, signal.SIGKILL) if os.getpgrp() == os.getpid() else os._exit(1)


def main() -> None:
    job = Job.from_dict(json.loads(sys.stdin.buffer.readline()))
    threading.Thread(target=_die_with_launcher, name="lifeline", daemon=True).start()
    # All is written by now, and the libraries' own threads and exit hooks can only delay or hang.
    os._exit(work(job))


if __name__ == "__main__":
    main()

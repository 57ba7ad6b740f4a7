"""A filter from a worker's output to its log, which replaces each secret by its name.

It is a process and not a thread, so that it still writes out what a crashing worker said last.
"""

import os
import signal
import sys

from pinfold.spec.secrets import redact, secret_values

if __name__ == "__main__":
    # A scheduler signals every process of a job, and the worker has more to say after that.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    secrets = secret_values(sys.argv[1:])
    for line in sys.stdin.buffer:
        try:
            os.write(1, os.fsencode(redact(os.fsdecode(line), secrets)))
        except OSError:
            continue  # On a full disk, the worker must meet that error itself, not a broken pipe.

"""An attempt's log."""

import contextlib
import logging
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence

from pinfold.spec.secrets import secret_values
from pinfold.store.append_log import AppendLog
from pinfold.store.location import Location
from pinfold.worker.chores import REMOTE_POLL_SECONDS, repeat

_DRAIN_SECONDS = 2.0


@contextlib.contextmanager
def logging_to(location: Location, secret_names: Sequence[str]) -> Iterator[Callable[[], None]]:
    """Send all that this process prints, from Python or from C++, to the log.

    Yield a function that completes the log, for a thread that ends the process within the block.
    """
    log = AppendLog(location)
    redactor = None
    with log.path.open("ab") as file:
        if secret_values(secret_names):
            command = [sys.executable, "-P", "-m", "pinfold.worker.redact", *secret_names]
            redactor = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file)
        with (redactor and redactor.stdin) or file as sink:
            _print_to(sink.fileno())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(name)s %(message)s")
    logging.getLogger("pinfold").setLevel(logging.INFO)
    if not location.local:
        repeat(log.publish, REMOTE_POLL_SECONDS)

    def complete() -> None:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if redactor:
                _print_to(os.open(os.devnull, os.O_WRONLY))
                redactor.wait(_DRAIN_SECONDS)
        with contextlib.suppress(OSError):
            log.complete()

    try:
        yield complete
    except Exception:
        with contextlib.suppress(OSError):
            traceback.print_exc()
        raise
    finally:
        complete()


def _print_to(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)

"""Waiting for a remote store that has gone away, while there is work to lose, and not for ever."""

import contextlib
import errno
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from pinfold.spec.errors import InputError, describe_error

PATIENCE_VARIABLE = "PINFOLD_STORE_PATIENCE"
DEADLINE_VARIABLE = "PINFOLD_STORE_DEADLINE"
_USUAL_PATIENCE, _USUAL_DEADLINE = 600.0, 300.0
_TRANSIENT = {
    "ClientError": "aiohttp",
    "ConnectionError": "botocore",
    "HTTPClientError": "botocore",
}
_patience = 0.0
_frameworks_retries: list[int] = []
"""What s3fs's `retries` was before each `patient_s3fs` that is still open, in any thread."""
_changing_retries = threading.Lock()


class StoreAwayError(OSError):
    pass


def patience() -> float:
    """Seconds for which a request is tried again."""
    return _seconds(PATIENCE_VARIABLE, _USUAL_PATIENCE)


def deadline() -> float:
    """Seconds after which one request is given up, however far it has come."""
    if not (seconds := _seconds(DEADLINE_VARIABLE, _USUAL_DEADLINE)):
        raise InputError(f"{DEADLINE_VARIABLE} must be more than 0 seconds.")
    return seconds


def _seconds(variable: str, usual: float) -> float:
    text = os.environ.get(variable) or str(usual)
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"{variable} must be a number of seconds, not {text!r}.")
    return float(text)


@contextlib.contextmanager
def riding_out() -> Iterator[None]:
    """In all threads. Outside this, as in `status`, a store that is away is an error at once."""
    global _patience
    before, _patience = _patience, patience()
    try:
        yield
    finally:
        _patience = before


def patient[**P, R](operation: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(operation)
    def retrying(*arguments: P.args, **options: P.kwargs) -> R:
        global _patience
        started = time.monotonic()
        while True:
            try:
                return operation(*arguments, **options)
            except Exception as error:
                if not is_transient(error):
                    raise
                waited = time.monotonic() - started
                if waited >= _patience:
                    # What tidies up after this failure must not wait as long again.
                    _patience = 0.0
                    message = f"The store does not answer ({describe_error(error)})"
                    raise StoreAwayError(errno.EHOSTUNREACH, message) from error
                with contextlib.suppress(OSError):
                    print(f"Waiting for the store: {describe_error(error)}", file=sys.stderr)
                time.sleep(min(30, 1 + waited / 4))

    return retrying


def is_transient(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    # s3fs raises an OSError from botocore's error, which holds the server's answer.
    answer = getattr(error.__cause__ or error, "response", None)
    if isinstance(answer, dict) and (
        code := answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    ):
        return _is_worth_retrying(code)
    if type(error).__module__ == "gcsfs.retry" and (code := getattr(error, "code", None)):
        return _is_worth_retrying(int(code))
    # By name, so that a local store imports neither library.
    return any(
        _TRANSIENT.get(kind.__name__) == kind.__module__.partition(".")[0]
        for kind in type(error).__mro__
    )


def _is_worth_retrying(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


@contextlib.contextmanager
def patient_s3fs(path: str) -> Iterator[None]:
    """For a framework's own writes. Retrying its whole call would leave the other ranks behind."""
    if not path.startswith("s3://"):
        yield
        return
    import s3fs

    s3fs.set_custom_error_handler(is_transient)
    with _changing_retries:
        _frameworks_retries.append(s3fs.S3FileSystem.retries)
        # s3fs's first ten pauses take 29 s together, and each later one 15.
        if patience() >= 29:
            s3fs.S3FileSystem.retries = 10 + round(patience() / 15)
    try:
        yield
    finally:
        with _changing_retries:
            s3fs.S3FileSystem.retries = _frameworks_retries.pop()

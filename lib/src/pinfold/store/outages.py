"""Retrying requests to a remote store during an outage, for as long as there is work to lose."""

import contextlib
import errno
import functools
import os
import sys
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
    "IncompleteRead": "urllib3",
    "IncompleteReadError": "botocore",
    "ResponseParserError": "botocore",
}
"""The errors that are worth a retry, each with the package that defines it."""
_BLIP_SECONDS = 1.0
"""Even a command with no work to lose tries again for this long, since connections do drop."""
_patience = 0.0


class StoreAwayError(OSError):
    pass


def patience() -> float:
    """Return the seconds for which a request is retried within `riding_out`."""
    return seconds_in(PATIENCE_VARIABLE, _USUAL_PATIENCE)


def deadline() -> float:
    """Return the timeout of one request in seconds, however far the request has come."""
    if not (seconds := seconds_in(DEADLINE_VARIABLE, _USUAL_DEADLINE)):
        raise InputError(f"{DEADLINE_VARIABLE} must be more than 0 seconds.")
    return seconds


def seconds_in(variable: str, usual: float) -> float:
    """Return the seconds that an environment variable sets, or else `usual`."""
    text = os.environ.get(variable) or str(usual)
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"{variable} must be a number of seconds, not {text!r}.")
    return float(text)


@contextlib.contextmanager
def riding_out() -> Iterator[None]:
    """Make all threads wait out an outage. Otherwise, as in `status`, it is soon an error."""
    global _patience
    before, _patience = _patience, patience()
    try:
        yield
    finally:
        _patience = before


def current_patience() -> float:
    """Return the seconds for which a request that fails now would be retried."""
    return max(_patience, _BLIP_SECONDS)


def patient[**P, R](operation: Callable[P, R]) -> Callable[P, R]:
    """Wrap an operation on a store, so that it is retried after a transient error."""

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
                if waited >= current_patience():
                    # What tidies up after this failure must not wait as long again.
                    _patience = 0.0
                    message = f"The store does not answer ({describe_error(error)})"
                    raise StoreAwayError(errno.EHOSTUNREACH, message) from error
                if waited < _BLIP_SECONDS:
                    time.sleep(_BLIP_SECONDS / 4)
                    continue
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

"""The errors that reach users as a message and an exit code, never as a traceback."""

import difflib
import functools
import logging
from collections.abc import Callable, Iterable


class PinfoldError(Exception):
    """Work failed, or a check did not pass."""

    exit_code = 1


class InputError(PinfoldError):
    """The request cannot work as given. The message names the cause and the fix."""

    exit_code = 2


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning only once, however many runs of a sweep cause it."""
    logging.getLogger(__name__).warning("warning: %s", message)


def list_choices(given: str, choices: Iterable[str]) -> str:
    """Return a sentence that lists the valid choices, after a suggestion if one is close."""
    names = list(choices)
    if not names:
        return "There is none to choose from."
    return f"{close_choice(given, names)}Choose from: {', '.join(names)}."


def close_choice(given: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(given.lower(), list(choices), n=1)
    return f"Did you mean {close[0]!r}? " if close else ""


def brief(value: object, limit: int = 60) -> str:
    """Return a value's repr, cut to fit in a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def describe_error(error: BaseException, redacted: Callable[[str], str] = str) -> str:
    """Describe a library's error in one line. Secrets are redacted before the text is cut."""
    if isinstance(error, OSError) and error.strerror:
        return redacted(str(error.strerror))
    text = " ".join(redacted(str(error)).split())[:400]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__

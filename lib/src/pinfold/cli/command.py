"""What every command shares: messages on standard error, one result, and the exit codes."""

import argparse
import contextlib
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from pinfold.analysis.progress import CLEAR
from pinfold.backends import close_backends
from pinfold.spec.errors import InputError, PinfoldError, describe_error
from pinfold.spec.secrets import redact, secret_values
from pinfold.spec.terminal import escape_controls
from pinfold.workspace.result import Interrupted, Result

INTERRUPTED = 130


@dataclass(frozen=True, kw_only=True)
class _Failure(Result):
    error: str


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation would break as soon as a new option shared its prefix.
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


class _Messages(logging.StreamHandler):  # type: ignore[type-arg]
    def format(self, record: logging.LogRecord) -> str:
        # In a terminal, live progress lines may be standing where this message goes.
        clear = CLEAR if self.stream.isatty() else ""
        return clear + _shown(record.getMessage())


def _shown(text: str) -> str:
    return escape_controls(redact(text, secret_values()))


def run_command(command: Callable[[], Result], arguments: Sequence[str]) -> int:
    """Run a command, print its result, and return the exit code."""
    as_json = "--json" in arguments
    log = logging.getLogger("pinfold")
    log.handlers, log.propagate = [_Messages(sys.stderr)], False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may not fit the terminal.
    try:
        # An experiment's own prints must not break the one JSON object.
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            result = command()
        exit_code = int(not result.succeeded)
    except Interrupted as interruption:
        result, exit_code = interruption.result, INTERRUPTED
    except (PinfoldError, OSError, KeyboardInterrupt) as error:
        message, exit_code = _explain(error)
        result = _Failure(error=redact(message, secret_values()))
        log.error("error: %s", result.error)
    finally:
        close_backends()
    text = json.dumps(result.to_dict(), indent=1) if as_json else _shown(result.text)
    for stream, output in (
        (sys.stderr, CLEAR if sys.stderr.isatty() else ""),
        (sys.stdout, text and text + "\n"),
    ):
        try:
            print(output, end="", file=stream, flush=True)
        except BrokenPipeError:
            # Python would try the flush again at exit, and change the exit code when it fails.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return exit_code


def _explain(error: BaseException) -> tuple[str, int]:
    """Return an error's message and its exit code."""
    if isinstance(error, PinfoldError):
        return str(error), error.exit_code
    if isinstance(error, OSError):
        return (f"{error.filename}: " if error.filename else "") + describe_error(error), 1
    return "Interrupted.", INTERRUPTED

"""A worker's error as one line for the record."""

import errno
import os
import traceback
from collections.abc import Iterable
from pathlib import Path

from pinfold.guard import guarding
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.spec.secrets import redact, secret_values


def explain(error: BaseException, secret_names: Iterable[str]) -> str:
    secrets = secret_values(secret_names)
    if advice := guarding.advice_for(error):
        return redact(advice, secrets)
    if isinstance(error, PinfoldError):
        return redact(str(error), secrets)
    text = describe_error(error, lambda whole: redact(whole, secrets))
    if isinstance(error, ImportError):
        return (
            f"{text.rstrip('.')}. A worker sees only what is in its id: the locked packages and "
            "the modules beside launch.py that its code names in an import statement."
        )
    if any(os.strerror(code) in f"{text} {error}" for code in (errno.ENOSPC, errno.EDQUOT)):
        return "The disk is full. Free some space and launch again: it will go on."
    if "RESOURCE_EXHAUSTED" in text or "OutOfMemoryError" in text:
        return f"A device ran out of memory. Lower --microbatch, or add nodes. {text}"
    return text


def explain_function(
    error: BaseException, secret_names: Iterable[str], code: str
) -> tuple[str, str]:
    """Return a one-line message, and the traceback from the experiment's first frame on.

    `code` is the folder with the experiment's modules.
    """
    details = traceback.TracebackException.from_exception(error)
    user_frames = [frame for frame in details.stack if frame.filename.startswith(code)]
    if user_frames:
        del details.stack[: details.stack.index(user_frames[0])]
    trace = "".join(details.format()).replace(f"{code}/", "")
    message = explain(error, secret_names)
    path = str(getattr(error, "filename", None) or code)
    is_program = any(frame.filename.endswith("subprocess.py") for frame in details.stack)
    is_in_experiment = not os.path.isabs(path) or path.startswith((code, os.getcwd()))
    if isinstance(error, FileNotFoundError) and is_in_experiment and not is_program:
        message = (
            f"There is no {error.filename or error}. A function runs away from the experiment's "
            "folder, and gets only its inputs: declare the file there."
        )
    where = (
        f"{Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno}: "
        if user_frames
        else ""
    )
    return where + message, trace

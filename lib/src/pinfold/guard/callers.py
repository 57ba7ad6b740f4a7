"""Finding out, from the stack, whose code asks for a file, a program or a variable."""

import enum
import os
import sys
from pathlib import Path
from types import FrameType

from pinfold.guard.policy import Policy

_GUARD, _HARNESS = (f"{folder}/" for folder in Path(__file__).parents[:2])
_GO_BETWEENS = {
    *("os", "posixpath", "genericpath", "pathlib", "glob", "shutil", "fileinput", "contextlib"),
    *("io", "codecs", "gzip", "bz2", "lzma", "zipfile", "tarfile", "configparser"),
    *("collections", "subprocess", "asyncio"),
}
"""An access through one of these standard modules counts as an access by their caller.

They only open, run or look up what the caller names.
"""


class Caller(enum.Enum):
    EXPERIMENT = enum.auto()
    LIBRARY = enum.auto()
    """The access comes from a library that the experiment's code has called."""
    HARNESS = enum.auto()
    """The access is the harness's own, in a process that it shares with the experiment's code."""


def find_caller(policy: Policy) -> Caller:
    code, is_direct = tuple(policy.code), True
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(code):
            return Caller.EXPERIMENT if is_direct else Caller.LIBRARY
        if not file.startswith(_GUARD):
            if policy.shares_process and file.startswith(_HARNESS):
                break
            module = str(frame.f_globals.get("__name__")).partition(".")[0]
            is_direct = is_direct and module in _GO_BETWEENS
        frame = frame.f_back
    return Caller.HARNESS if policy.shares_process else Caller.LIBRARY


def experiment_line(policy: Policy) -> str | None:
    """Return the innermost line of the experiment's code that is running, as `rows.py, line 3`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_code.co_filename.startswith(tuple(policy.code)):
        frame = frame.f_back
    return frame and f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"

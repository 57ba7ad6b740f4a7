"""Noticing when code looks for one of the experiment's files, which a worker does not have.

Asking whether `data/` exists, or globbing it, would otherwise find nothing and raise nothing.
"""

import functools
import os
import sys
import traceback
from typing import Any

from pinfold.guard import denials
from pinfold.guard.callers import Caller, find_caller
from pinfold.guard.denials import Denial, DeniedListingError
from pinfold.guard.policy import Policy

_LISTING = {"glob", "rglob", "iglob", "_iterdir", "_list"}
_WRITING = {"makedirs", "mkdir", "copy", "copy2", "copyfile", "copytree", "move", "_change"}
"""The names of functions which, when on the stack, show why a path is being checked."""


def watch_for_absent_files(policy: Policy) -> None:
    stat, names = os.stat, set(policy.experiment_files)
    folders = {os.getcwd(), *map(os.path.dirname, policy.code)}

    def check(path: str) -> None:
        inside = (path.removeprefix(f"{folder}/") for folder in folders)
        name = next((relative for relative in inside if relative.partition("/")[0] in names), None)
        if not name or find_caller(policy) is not Caller.EXPERIMENT:
            return
        running = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
        if not running & _WRITING:
            denials.note(policy, denial := Denial("list" if running & _LISTING else "read", name))
            if denial.action == "list":
                raise DeniedListingError(denial.advice)

    @functools.wraps(stat)
    def watched_stat(path: Any, **options: Any) -> os.stat_result:
        try:
            return stat(path, **options)
        except FileNotFoundError:
            check(os.path.abspath(os.fsdecode(path)))
            raise

    os.stat = watched_stat
    for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        supported.add(watched_stat)

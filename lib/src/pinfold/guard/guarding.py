"""Setting the guard up, turning it on, and reporting what it did."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType

from pinfold.guard import denials, system, variables
from pinfold.guard.absent import watch_for_absent_files
from pinfold.guard.access import Access
from pinfold.guard.callers import Caller, find_caller
from pinfold.guard.denials import Denial, DeniedError, DeniedListingError, UndeclaredVariableError
from pinfold.guard.hook import Hook
from pinfold.guard.imports import restrict_imports
from pinfold.guard.order import sort_listings
from pinfold.guard.policy import POLICY_VARIABLE, Policy
from pinfold.guard.reports import GuardReport
from pinfold.guard.stand_ins import write_stand_ins

_MONITORING_TOOL = 4
"""A `sys.monitoring` tool id that Python has not set aside for debuggers and profilers."""
_PATHS_IN_TEXT = re.compile(r"""'(/[^']+)'|"(/[^"]+)"|(?<![\w.])(/[^\s'":,;()\[\]]+)""")
_LIBRARY_FOLDERS = ("MPLCONFIGDIR", "TRITON_HOME", "TORCH_EXTENSIONS_DIR", "JOBLIB_TEMP_FOLDER")
"""Variables that move what libraries would keep in the user's home."""
_access: Access | None = None
"""The rules for what this process may access, or None until the process is guarded."""
_enforced: list[str] = []
"""What Landlock enforces in this process."""


def prepare(policy: Policy) -> None:
    """Make a policy's folder, before any process is started under it."""
    for folder in (policy.programs, policy.home, policy.temporary):
        os.makedirs(folder)
    for name, path in (system.library_programs() | policy.tools).items():
        os.symlink(path, os.path.join(policy.programs, name))
    Path(policy.denials).touch()
    write_stand_ins(policy)
    policy.save()


def guard_this_process(
    policy: Policy,
    readable: Sequence[str] = (),
    writable: Sequence[str] = (),
    uses_landlock: bool = True,
) -> None:
    """Turn the guard on for the rest of this process's life.

    In a process that the harness shares, `readable` and `writable` are what its own work needs.
    """
    os.environ.update(variables.for_children(policy))
    if policy.shares_process:
        os.environ.update(dict.fromkeys(("TMPDIR", *_LIBRARY_FOLDERS), policy.temporary))
        tempfile.tempdir = policy.temporary
    access = Access(policy)
    if uses_landlock:
        _enforced.extend(access.confine([*readable], [*writable]))
    _watch(access)


def report() -> GuardReport | None:
    """Return what has guarded this process and its children, and what they were denied."""
    if _access is None:
        return None
    denied = sorted(map(str, denials.noted(_access.policy)))
    return {"audit_hook": True, "landlock": list(_enforced), "denied": denied}


def guard_this_child() -> None:
    """Turn the audit hook on in a child process. Landlock is inherited."""
    policy = Policy.load(os.environ[POLICY_VARIABLE])
    if policy.harness_modules is not None:
        restrict_imports(policy.harness_modules, policy.hidden_packages)
    _watch(Access(policy))


def _watch(access: Access) -> None:
    global _access
    _access = access
    sort_listings()
    Hook(access).install()
    watch_for_absent_files(access.policy)
    variables.hide_undeclared(access.policy)
    if not hasattr(sys, "monitoring"):  # A second environment may have a Python before 3.12.
        return
    # Landlock reports a denial only to the code that it stops, so watch the errors that are raised.
    sys.monitoring.use_tool_id(_MONITORING_TOOL, "pinfold")
    sys.monitoring.register_callback(_MONITORING_TOOL, sys.monitoring.events.RAISE, _on_raise)
    sys.monitoring.set_events(_MONITORING_TOOL, sys.monitoring.events.RAISE)


def _on_raise(code: CodeType, offset: int, error: BaseException) -> None:
    if type(error) is not PermissionError or _access is None:
        return
    if find_caller(_access.policy) is not Caller.HARNESS:
        for denial in _undeclared_paths_in(str(error), _access):
            denials.note(_access.policy, denial)


def _undeclared_paths_in(text: str, access: Access) -> Iterator[Denial]:
    for path in map("".join, _PATHS_IN_TEXT.findall(text)):
        if os.path.exists(path) and not access.allows("read", path, Caller.LIBRARY):
            yield Denial("list" if os.path.isdir(path) else "read", path)


def advice_for(error: BaseException) -> str | None:
    """Return how to declare what this error is about, if the guard is its cause.

    A library or a child process may have wrapped the guard's own error in another.
    """
    if _access is None:
        return None
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    for cause in causes:
        if isinstance(cause, DeniedError | DeniedListingError):
            return str(cause.args[-1]).strip().rpartition("\n")[2]
        if isinstance(cause, UndeclaredVariableError) and cause is error:
            return Denial("variable", cause.args[0]).advice
    text = " ".join(f"{cause} {getattr(cause, 'stderr', None) or ''}" for cause in causes)
    matching = [denial for denial in denials.noted(_access.policy) if denial.target in text]
    if "permission denied" in text.lower():
        matching += _undeclared_paths_in(text, _access)
    return matching[0].advice if matching else None


def own_files(policy: Policy) -> set[Path]:
    """Return the entries of the folders that guarded code may write."""
    folders = (*policy.writable, policy.home, policy.temporary)
    return {entry for folder in folders for entry in Path(folder).iterdir()}


def start_afresh(policy: Policy, kept: set[Path]) -> None:
    """Remove the files and the denials of one unit of work, so that the next cannot find them."""
    denials.forget(policy)
    for entry in own_files(policy) - kept:
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()

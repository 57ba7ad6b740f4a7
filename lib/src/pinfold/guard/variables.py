"""The environment variables that the experiment's code sees."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pinfold.guard import denials, system
from pinfold.guard.callers import Caller, find_caller
from pinfold.guard.denials import Denial, UndeclaredVariableError
from pinfold.guard.policy import POLICY_VARIABLE, Policy

HASH_SEED = "0"
"""Fixes the order of sets. It is in this module so that it is in every function's id."""
_SAME_EVERYWHERE = {
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "USER": "pinfold",
    "LOGNAME": "pinfold",
    "PYTHONUTF8": "1",
    # A fixed hash seed keeps the order of sets the same, and so the bytes that are written.
    "PYTHONHASHSEED": HASH_SEED,
    # By default, libraries contact cloud metadata servers and trackers.
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "GIT_PYTHON_REFRESH": "quiet",
}
RESERVED = ("PATH", "HOME", "TMPDIR", "PYTHONPATH", "PYTHONHASHSEED", POLICY_VARIABLE)
"""The environment variables that the guard sets, and that therefore cannot be declared."""


def visible(policy: Policy, outside: Mapping[str, str]) -> dict[str, str]:
    """Return the whole environment of guarded code, given the one outside."""
    names = [*policy.variables, *system.COMPILER_VARIABLES]
    names += [*system.NETWORK_VARIABLES, *system.CERTIFICATE_VARIABLES] if policy.network else []
    passed = {
        name: value
        for name, value in outside.items()
        if name in names or name.startswith(system.MACHINE_VARIABLES)
    }
    # JAX's cache lies outside the folders that a function may write.
    passed.pop("JAX_COMPILATION_CACHE_DIR", None)
    python = policy.python or (sys.prefix != sys.base_prefix and sys.executable)
    search = [policy.programs, *([os.path.dirname(python)] if python else [])]
    # A tool's scripts call the programs of its dependencies by name.
    search += [f"{prefix}/bin" for prefix in policy.tool_prefixes]
    private_paths = {
        "PATH": os.pathsep.join(search),
        "HOME": policy.home,
        "TMPDIR": policy.temporary,
        "JOBLIB_TEMP_FOLDER": policy.temporary,
        "MARIN_PREFIX": f"{policy.home}/marin",
    }
    return _SAME_EVERYWHERE | private_paths | passed | for_children(policy)


def for_children(policy: Policy) -> dict[str, str]:
    """Return the variables with which a Python child process guards itself as it starts."""
    guard = Path(__file__).parent
    search = [str(guard / "startup")]
    # A harness that is not installed is found only through this variable.
    if (harness := str(guard.parents[1])) in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        search.append(harness)
    search += {os.path.dirname(path) for path in policy.lab_files}
    return {POLICY_VARIABLE: policy.file, "PYTHONPATH": os.pathsep.join(search)}


def hide_undeclared(policy: Policy) -> None:
    """Make `os.environ` show the experiment's code only what it may see, and note what it misses.

    In a process that the harness shares, libraries still see the rest, which they may need.
    """
    seen = visible(policy, os.environ) if policy.shares_process else dict(os.environ)
    declared, hidden = set(policy.variables), set(policy.hidden_variables)

    def is_experiment() -> bool:
        return find_caller(policy) is Caller.EXPERIMENT

    class Environment(os._Environ):  # type: ignore[type-arg]
        def __getitem__(self, name: str) -> str:
            if not is_experiment():
                return str(super().__getitem__(name))
            if name in seen:
                return seen[name]
            if name in declared:
                raise KeyError(name)
            if name in hidden:
                denials.note(policy, Denial("variable", name))
            raise UndeclaredVariableError(name)

        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, value)
            if not policy.shares_process or is_experiment():
                seen[name] = value

        def __delitem__(self, name: str) -> None:
            seen.pop(name, None)
            super().__delitem__(name)

        def __iter__(self) -> Iterator[str]:
            return iter(list(seen)) if is_experiment() else super().__iter__()

    os.environ.__class__ = Environment
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_with_seen(self: Any, *arguments: Any, **options: Any) -> None:
        if is_experiment():
            environment = dict(seen if options.get("env") is None else options["env"])
            if "PATH" in environment:
                environment["PATH"] += f"{os.pathsep}{policy.stand_ins}"
            options["env"] = environment
        start(self, *arguments, **options)

    subprocess.Popen.__init__ = start_with_seen  # type: ignore[method-assign]

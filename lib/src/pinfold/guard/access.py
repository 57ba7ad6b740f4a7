"""Deciding whether a path or a program is within a policy."""

import os
import sys

from pinfold.guard import landlock, system
from pinfold.guard.callers import Caller
from pinfold.guard.policy import Policy, Roots


class Access:
    """A policy plus the paths that libraries need, as the audit hook and Landlock enforce it."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        programs = [
            os.readlink(f"{policy.programs}/{name}") for name in os.listdir(policy.programs)
        ]
        self.python = system.python_folders()
        self.own_folders = [*policy.writable, policy.home, policy.temporary]
        own_paths = [*self.own_folders, policy.denials, *system.STANDARD_FILES]
        code = [
            *self.python,
            *system.code_folders(programs),
            *programs,
            *policy.tool_prefixes,
            sys.executable,
            policy.stand_ins,
            *policy.lab_files,
        ]
        # Python keeps its bytecode beside the packages, and beside the copies of the modules.
        modules = [*self.python, *map(os.path.dirname, policy.code)]
        self._writable = [*own_paths, *policy.library_caches, *modules, "/dev", "/proc"]
        self._executable = [*code, *self.own_folders, *policy.readable, *policy.library_caches]
        self._readable = [*self._executable, *self._writable, *system.data_folders(programs)]
        self._readable += [policy.file, policy.programs]
        tools = [*policy.tools.values(), *(f"{policy.programs}/{name}" for name in system.SHELLS)]
        in_id = [*policy.tool_prefixes, *policy.lab_files]
        self._roots = {
            ("read", Caller.EXPERIMENT): Roots(
                [*own_paths, *policy.readable, *self.python, *in_id, system.TIME_ZONES]
            ),
            ("read", Caller.LIBRARY): Roots(self._readable),
            ("write", Caller.EXPERIMENT): Roots(own_paths),
            ("write", Caller.LIBRARY): Roots(self._writable),
            ("run", Caller.EXPERIMENT): Roots(
                [*tools, sys.executable, *own_paths, *policy.readable, *in_id]
            ),
            ("run", Caller.LIBRARY): Roots(self._executable),
        }

    def allows(self, action: str, path: str, caller: Caller) -> bool:
        """Return whether a caller may `read`, `write` or `run` a path."""
        if caller is Caller.HARNESS or path.startswith(("/dev/std", "/dev/fd/", "/proc/self/")):
            return True
        real = os.path.realpath(path)
        if self._roots[action, Caller.EXPERIMENT].hold(real):
            return True
        # Libraries may write to shared memory, but not read it: people keep data there too.
        is_shared_data = action == "read" and real.startswith(f"{system.SHARED_MEMORY}/")
        return self._roots[action, caller].hold(real) and not is_shared_data

    def confine(self, readable: list[str], writable: list[str]) -> list[str]:
        """Have the kernel enforce the policy, with these paths besides. Return what it enforces.

        A process that the harness shares needs the network and the programs of its cluster.
        """
        is_shared, scratch = self.policy.shares_process, Roots([self.policy.scratch])
        return landlock.confine(
            [*self._readable, *readable],
            [path for path in self.policy.readable if scratch.hold(os.path.realpath(path))],
            [*self._writable, *writable],
            None if is_shared else self._executable,
            closes_network=not (is_shared or self.policy.network),
        )

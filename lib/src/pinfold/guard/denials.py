"""What the guard has denied, and how to declare it."""

import contextlib
import errno
import json
import keyword
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pinfold.guard.callers import experiment_line
from pinfold.guard.policy import Policy

Action = Literal["read", "list", "write", "run", "connect", "variable"]
_MOST_NOTED = 100
"""The most denials that one process notes, so that a loop cannot fill the record."""
_noted: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Denial:
    action: Action
    target: str

    def __str__(self) -> str:
        verbs = {"connect": "connect to", "variable": "read the environment variable"}
        return f"{verbs.get(self.action, self.action)} {self.target}"

    @property
    def advice(self) -> str:
        """The error's message, with the line that declares the target."""
        quoted = json.dumps(self.target, ensure_ascii=False)
        if self.action == "write":
            return (
                f"It may not write {self.target}. Inputs are read-only, and only the output folder "
                "and the temporary folder can be written. Work on a copy there."
            )
        if self.action == "connect":
            return (
                f"It may not connect to {self.target}, since the network is closed. Give the URL "
                "in inputs, where its content counts, or declare network=True."
            )
        if self.action == "run":
            line = f"tools=[{json.dumps(os.path.basename(self.target), ensure_ascii=False)}]"
        elif self.action == "variable":
            line = f"env=[{quoted}]"
        else:
            name = _parameter_for(self.target)
            line = f'inputs={{"{name}": {quoted}}}, and open the path that the function gets for it'
        return f"It may not {self}, which is not in its id. Declare it: {line}"


class DeniedError(PermissionError):
    """The experiment's code asked for something that its node does not declare."""

    @classmethod
    def of(cls, denial: Denial) -> "DeniedError":
        return cls(errno.EACCES, denial.advice)


class DeniedListingError(RuntimeError):
    """A denied listing. `glob` and `os.walk` would take an OSError for an empty folder."""


class UndeclaredVariableError(KeyError):
    """The experiment's code asked for an environment variable that its node does not declare."""


def note(policy: Policy, denial: Denial) -> None:
    """Write a denial to the log and to the policy's list, since the code may catch its error."""
    key = (denial.action, denial.target)
    if key in _noted or len(_noted) >= _MOST_NOTED:
        return
    _noted.add(key)
    line = experiment_line(policy)
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"denied: {denial}{f' ({line})' if line else ''}\n"))
        with open(policy.denials, "a") as file:
            print(json.dumps(key), file=file)


def noted(policy: Policy) -> list[Denial]:
    """Return the denials of all processes under a policy, each once."""
    lines = Path(policy.denials).read_text().splitlines()
    return [Denial(*json.loads(line)) for line in dict.fromkeys(lines)][:_MOST_NOTED]


def forget(policy: Policy) -> None:
    _noted.clear()
    os.truncate(policy.denials, 0)


def _parameter_for(path: str) -> str:
    name = re.sub("[^a-z0-9]+", "_", os.path.basename(path).lower().lstrip(".").partition(".")[0])
    is_usable = name.isidentifier() and not keyword.iskeyword(name) and len(name) <= 40
    return name if is_usable and name != "out" else "data"

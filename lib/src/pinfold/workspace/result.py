"""What every verb returns."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from pinfold.spec.terminal import escape_controls


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """A verb's outcome. The fields that a subclass adds are what `--json` prints."""

    text: str = ""
    """The text that the command line prints."""
    succeeded: bool = True
    """Whether every node and check succeeded. If not, the command line exits with code 1."""

    def to_dict(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        return {name: values[name] for name in values if name not in ("text", "succeeded")}

    def __repr__(self) -> str:
        return escape_controls(self.text)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C has ended a verb, and `result` says how far the verb came."""

    def __init__(self, result: Result) -> None:
        self.result = result


def unless_interrupted[R: Result](result: R, is_interrupted: bool) -> R:
    if is_interrupted:
        raise Interrupted(result)
    return result

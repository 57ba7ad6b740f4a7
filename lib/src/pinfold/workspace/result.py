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
        values = _plain(self)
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


def _plain(value: Any) -> Any:
    """Return a value with dicts in place of its dataclasses.

    `dataclasses.asdict` would also copy each path that refers to a node, with that node's inputs.
    """
    if dataclasses.is_dataclass(value):
        return {
            field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value

"""The process that runs a run's rewards and its own rollout. It inherits the worker's guard."""

import contextlib
import faulthandler
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Mapping
from multiprocessing.connection import Connection
from typing import Any, Self, TypedDict, cast

from pinfold.guard import guarding
from pinfold.guard.order import seed_generators
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.spec.loading import load_function
from pinfold.spec.signature import Call


class SampleFields(TypedDict):
    """The text and the attributes of a `SampleText`."""

    text: str
    reply: str
    turns: list[str]
    tokens: list[int]
    pieces: list[str]
    is_cut: bool


class SampleText(str):
    """The text of the model's last turn, with the rest of its sample as attributes."""

    reply: str
    """The text after any reasoning. It is empty if the reasoning did not end."""
    turns: list[str]
    """The text of each of the model's turns."""
    tokens: list[int]
    """The ids that the model wrote in all its turns, including those that it stopped at."""
    pieces: list[str]
    """The text of each of those tokens."""
    is_cut: bool
    """Whether the sample reached a limit on its tokens before it could end."""

    @classmethod
    def of(cls, fields: SampleFields) -> Self:
        text = cls(fields["text"])
        vars(text).update({name: value for name, value in fields.items() if name != "text"})
        return text


class _Functions:
    """The requests that this process answers."""

    def __init__(self, calls: Mapping[str, Call]) -> None:
        self._calls = calls
        self._loaded: dict[str, Callable[..., Any]] = {}
        self._rollouts: dict[int, Generator[Any, Any, Any]] = {}

    def load(self, setting: str) -> None:
        self._function(setting)

    def reward(self, setting: str, sample: Any, row: dict[str, Any]) -> Any:
        is_group = isinstance(sample, list)
        given = list(map(SampleText.of, sample)) if is_group else SampleText.of(sample)
        try:
            return self._function(setting)(given, row)
        except KeyError as error:
            if type(error) is KeyError:  # And not the guard's, about an environment variable.
                error.add_note(f"The row has the fields {', '.join(row)}")
            raise

    def go_on(self, index: int, sample: SampleFields, row: dict[str, Any]) -> tuple[bool, Any]:
        """Give a turn to a sample's rollout. Return whether it has ended, and what it gave."""
        text = SampleText.of(sample)
        try:
            if index in self._rollouts:
                return False, self._rollouts[index].send(text)
            if not inspect.isgenerator(rollout := self._function("rl.rollout")(text, row)):
                raise PinfoldError(
                    "It is not a generator. Write `text = yield answer` for each further turn."
                )
            self._rollouts[index] = cast(Generator[Any, Any, Any], rollout)
            return False, next(rollout)
        except StopIteration as end:
            self._rollouts.pop(index, None)
            return True, end.value

    def abandon(self, index: int) -> None:
        """Close the rollout of a sample that has no room left, so that it cleans up."""
        self._rollouts.pop(index).close()

    def _function(self, setting: str) -> Callable[..., Any]:
        if setting not in self._loaded:
            self._loaded[setting] = load_function(self._calls[setting])
        return self._loaded[setting]


def _plain(value: Any) -> Any:
    """Return a value in Python's own types, so that the worker need import nothing to read it."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if value is None or isinstance(value, bool):
        return value
    if plain := next((kind for kind in (str, int, float) if isinstance(value, kind)), None):
        return plain(value)
    return float(value) if hasattr(value, "__float__") else f"<{type(value).__name__}>"


def _explain(error: BaseException) -> str:
    if isinstance(error, PinfoldError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if os.path.dirname(frame.filename) == sys.path[0]]
    where = f"{os.path.basename(own[-1].filename)}, line {own[-1].lineno}: " if own else ""
    notes = getattr(error, "__notes__", ())
    return where + ". ".join([guarding.advice_for(error) or describe_error(error), *notes])


def _serve(connection: Connection) -> None:
    code_folder, calls, timeout = connection.recv()
    sys.path.insert(0, code_folder)
    functions = _Functions(calls)
    connection.send(None)
    while True:
        request, key, arguments = connection.recv()
        # Each call has its own draws, so that a resumed run gets the same ones.
        seed_generators(key)
        # This timer needs no turn of the interpreter, and no `except` can catch it. It also ends
        # a hung process whose worker has been killed.
        faulthandler.dump_traceback_later(timeout, exit=True)
        failure = answer = None
        try:
            answer = _plain(getattr(functions, request)(*arguments))
        except BaseException as error:  # A sample's code may call `sys.exit`.
            traceback.print_exc()
            failure = _explain(error)
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        connection.send((failure, answer))


if __name__ == "__main__":
    # A scheduler signals every process of a job, and the step in progress still needs this one.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    with contextlib.suppress(EOFError, ConnectionError):  # The worker has ended.
        _serve(Connection(descriptor))
    os._exit(0)  # Without waiting for any thread that a reward has left.

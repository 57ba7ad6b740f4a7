"""A whole run, and the builders that make many from one."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Literal

from pinfold.spec.base import Spec
from pinfold.spec.data import Data
from pinfold.spec.errors import InputError, brief
from pinfold.spec.execution import Checkpoints, Execution
from pinfold.spec.model import Transformer, divisors
from pinfold.spec.optimizer import AdamW, Divergence, Schedule
from pinfold.spec.training import Training

Scale = Literal["smoke", "laptop", "full"]
_NAME = re.compile(r"\w[\w.+=-]{0,119}")


class Run(Spec):
    name: str
    """A label for people. It is not in the id, so renaming a run does not train it again."""
    suffix: str | None = None
    """In the id: gives a probe a folder of its own, apart from the run that it copies."""
    model: Transformer
    optimizer: AdamW
    schedule: Schedule = Schedule()
    data: Data
    train: Training
    divergence: Divergence = Divergence()
    checkpoints: Checkpoints = Checkpoints()
    execution: Execution = Execution()

    def _check(self) -> None:
        for label, text in (("name", self.name), ("suffix", self.suffix)):
            if text is not None and not _NAME.fullmatch(text):
                raise InputError(
                    f"The {label} {brief(text)} must be 1 to 120 letters, digits or . _ + = -, "
                    "and start with a letter or digit."
                )
        batch, microbatch = self.train.batch_size, self.execution.microbatch
        if microbatch and batch % microbatch:
            raise InputError(
                f"execution.microbatch ({microbatch}) must divide train.batch_size ({batch}). "
                f"Choose from: {divisors(batch)}."
            )

    @property
    def label(self) -> str:
        return f"{self.name}-{self.suffix}" if self.suffix else self.name


def sweep(base: Run, grid: Mapping[str, Iterable[object]]) -> list[Run]:
    """One run for each combination of values, named after them.

    `sweep(run, {"optimizer.lr": [5e-4, 1e-3]})` gives `NAME-lr5e-4` and `NAME-lr1e-3`.
    """
    axes = []
    for path, values in grid.items():
        listed = (
            list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        )
        if not listed:
            raise InputError(f"The sweep over {path} needs a list of values, not {brief(values)}.")
        axes.append([(path, value, _tag(path, value, n)) for n, value in enumerate(listed)])
    return [
        base.override(
            {path: value for path, value, _ in point}
            | {"name": "-".join([base.name, *(tag for _, _, tag in point)])}
        )
        for point in itertools.product(*axes)
    ]


def _tag(path: str, value: object, position: int) -> str:
    field = path.rsplit(".", 1)[-1]
    if isinstance(value, float) and 0 < value < 0.1:
        mantissa, exponent = f"{value:.11e}".split("e")
        return f"{field}{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{field}{value}"
    if _NAME.fullmatch(str(value)):
        return f"{field}={str(value).lower()}"
    return f"{field}{position}"


def parse_overrides(assignments: Iterable[str]) -> dict[str, object]:
    """`PATH=VALUE` texts as the argument of `Run.override`, each read as its setting's type."""
    changes: dict[str, object] = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        path = path.strip().lower().replace("-", "_")
        if not equals:
            raise InputError(
                f"--set takes PATH=VALUE, as in optimizer.lr=1e-3, not {brief(assignment)}."
            )
        kind = Run.kind_at(path)
        value = kind.parse(text)
        if issubclass(kind.base, Spec) and not kind.base.shorthand and value is not None:
            inner = ", ".join(f"{path}.{name}" for name in kind.base.kinds())
            raise InputError(f"{path} is a section. Choose from: {inner}.")
        if changes.setdefault(path, value) is not value and changes[path] != value:
            raise InputError(f"{path} is set twice, to {changes[path]} and {value}. Keep one.")
    return changes

"""A schedule that is a function of the experiment."""

import functools
import json
import math
import numbers
from collections.abc import Callable

from pinfold.nodes.train.spec.schedule import Schedule
from pinfold.spec.errors import InputError, brief
from pinfold.spec.loading import load_function
from pinfold.spec.signature import Call


def own_share(schedule: Schedule, step: int, steps: int) -> float:
    value = _loaded(json.dumps(schedule.to_dict()))(step, steps)
    # An optax schedule gives an array.
    share = value.item() if getattr(value, "shape", None) == () else value  # type: ignore[attr-defined]
    if not (isinstance(share, numbers.Real) and 0 <= float(share) < math.inf):
        raise InputError(
            f"The schedule {schedule.function} gives {brief(value)} at step {step}. It must return "
            "that step's share of optimizer.lr: a finite number, zero or more."
        )
    return float(share)


@functools.cache
def _loaded(schedule: str) -> Callable[[int, int], object]:
    section = Schedule.from_dict(json.loads(schedule))
    return load_function(Call.of_section(section, "the schedule", "step", "steps"))

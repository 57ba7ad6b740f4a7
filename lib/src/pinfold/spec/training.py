"""How long a run trains, on what batches, and from which start."""

import fractions
import math
from typing import Annotated, Literal

from pinfold.spec.base import Spec
from pinfold.spec.data import check_path
from pinfold.spec.errors import InputError
from pinfold.spec.kinds import Count, Index, Positive, Range, Seed

Steps = Annotated[int, Range(at_least=1, at_most=10**9)]


class Init(Spec):
    """Start from another run's checkpoint. It counts in the id, and is recorded as lineage."""

    section = "train.init"
    shorthand = "run"

    run: str
    """The run's path, or its id if it is in the same store."""
    step: Index | None = None
    """Default: the last, which needs the run to be finished."""
    load: Literal["weights", "state"] = "weights"
    """`state` also keeps the optimizer's moments and the step, which picks the next batch."""

    def _check(self) -> None:
        check_path(self.run, "train.init.run")


class Training(Spec):
    section = "train"
    alternatives = (("steps", "epochs"), ("epochs", "steps"))

    steps: Steps | None = None
    epochs: Positive | None = None
    batch_size: Annotated[int, Range(at_least=1, at_most=2**24)]
    """Rows of `seq_len` tokens in one update, over all devices."""
    seq_len: Annotated[int, Range(at_least=2, at_most=2**24)]
    seed: Seed = 0
    precision: Literal["float32", "bfloat16"] = "float32"
    """Of the computation. Weights and optimizer state are always float32."""
    eval_every: Count | None = None
    """In steps. The last step is always evaluated."""
    eval_rows: Count | None = None
    """Evaluate on this many rows, spread evenly over the validation data. Default: all."""
    count_padding: bool = False
    """Train on every position, padding included. `eval/loss` masks padding either way."""
    init: Init | None = None

    def _check(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise InputError(
                "Give the run's length as exactly one of train.steps and train.epochs."
            )

    def steps_for(self, rows: int) -> int:
        """The run's length on data that packs into `rows` rows. An epoch is rounded up."""
        if self.epochs is None:
            return self.total_steps
        # The decimal that was typed, not its float: 1.1 epochs of 10 steps are 11 steps, not 12.
        return math.ceil(fractions.Fraction(str(self.epochs)) * -(-rows // self.batch_size))

    @property
    def total_steps(self) -> int:
        if self.steps is None:
            raise InputError("A run in epochs has a number of steps only once it is planned.")
        return self.steps

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

"""How long a run trains, on what batches, and from which start."""

import fractions
import math
from collections.abc import Collection
from typing import Annotated, Literal

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Count, Index, Positive, Range, Seed, Use
from pinfold.spec.paths import check_path

Steps = Annotated[int, Range(at_least=1, at_most=10**9)]


class Init(Spec):
    """Another run's checkpoint to start from. It counts in the id, and is recorded as lineage."""

    section = "train.init"
    shorthand = "run"

    run: Annotated[str, Use.RUN]
    """The run's path, or its id if it is in the same store."""
    step: Index | None = None
    """The checkpoint's step. Default: the last, which needs the run to be finished."""
    load: Literal["weights", "state"] = "weights"
    """What to load. `state` adds the optimizer's state and the step, which picks the next batch."""

    def _check(self) -> None:
        check_path(self.run, "train.init.run")


class Training(Spec):
    section = "train"
    alternatives = (
        ("steps", "epochs", "tokens"),
        ("epochs", "steps", "tokens"),
        ("tokens", "steps", "epochs"),
        ("eval_every", "evaluations"),
        ("evaluations", "eval_every"),
    )

    steps: Steps | None = None
    epochs: Positive | None = None
    tokens: Count | None = None
    """A budget of tokens. The run takes as many whole steps as the budget allows."""
    batch_size: Annotated[int, Range(at_least=1, at_most=2**24)]
    """Rows of `seq_len` tokens in one update, over all devices."""
    seq_len: Annotated[int, Range(at_least=2, at_most=2**24)]
    seed: Seed = 0
    precision: Literal["float32", "bfloat16", "float8"] = "float32"
    """The precision of the computation. Weights and optimizer state are always float32.

    `float8` is for the layers' matrix products in training, and leaves the rest in bfloat16.
    """
    eval_every: Count | None = None
    """The number of steps between evaluations. The last step is always evaluated."""
    evaluations: Annotated[int, Range(at_least=2)] | None = None
    """The number of evaluations, with one before the first step and one after the last.

    Default for DPO: 5.
    """
    eval_rows: Count | None = None
    """The number of rows to evaluate on, spread evenly over the validation data. Default: all."""
    count_padding: bool = False
    """Whether to train on padding positions too. `eval/loss` masks padding either way."""
    z_loss: Positive | None = None
    """The weight of the squared log of the softmax's sum, added to `train/loss` as in PaLM."""
    init: Init | None = None

    def _check(self) -> None:
        if [self.steps, self.epochs, self.tokens].count(None) != 2:
            raise InputError(
                "Give the run's length as exactly one of train.steps, train.epochs and "
                "train.tokens."
            )
        if self.tokens and self.tokens < self.tokens_per_step:
            raise InputError(
                f"train.tokens ({self.tokens:,}) is less than one step's {self.tokens_per_step:,}."
            )
        if self.eval_every and self.evaluations:
            raise InputError("Give only one of train.eval_every and train.evaluations.")

    def steps_for(self, rows: int) -> int:
        """Return the run's steps on data that packs into `rows` rows. Each epoch is rounded up."""
        if self.epochs is None:
            return self.total_steps
        # Use the typed decimal, not its float: 1.1 epochs of 10 steps are 11 steps, not 12.
        return math.ceil(fractions.Fraction(str(self.epochs)) * -(-rows // self.batch_size))

    def steps_for_pairs(self, pairs: int) -> int:
        """Return the run's steps on pairs. As in published DPO runs, only the total rounds up."""
        if self.epochs is None:
            return self.total_steps
        return -(-math.ceil(fractions.Fraction(str(self.epochs)) * pairs) // self.batch_size)

    def evaluation_steps(self) -> Collection[int]:
        """Return the steps at which `evaluations` or `eval_every` puts an evaluation.

        The last step is evaluated regardless.
        """
        steps = self.total_steps
        if not self.evaluations:
            return range(self.eval_every, steps + 1, self.eval_every) if self.eval_every else ()
        gaps = min(steps, self.evaluations - 1)
        # Use equal gaps and a shorter last gap if that gives the count. Otherwise spread evenly.
        regular = range(0, steps, -(-steps // gaps))
        return {
            *(regular if len(regular) == gaps else (n * steps // gaps for n in range(gaps))),
            steps,
        }

    @property
    def total_steps(self) -> int:
        if self.tokens:
            return self.tokens // self.tokens_per_step
        if self.steps is None:
            raise InputError("A run in epochs has a number of steps only once it is planned.")
        return self.steps

    @property
    def compute_type(self) -> str:
        return "bfloat16" if self.precision == "float8" else self.precision

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

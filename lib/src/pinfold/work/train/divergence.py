"""Telling from the loss curve that a run has gone wrong."""

import collections
import math
from collections.abc import Mapping

from pinfold.spec.run import Run


class DivergenceGuard:
    """A function of the curve alone, so a resumed run that replays it decides just the same."""

    def __init__(self, run: Run, first_step: int) -> None:
        self._margin = run.divergence.margin
        self._patience = run.divergence.patience_for(run.train.total_steps)
        self._skips = run.optimizer.skip_nonfinite
        self._recent: collections.deque[float] = collections.deque(maxlen=self._patience)
        self._best = math.inf
        self._bad_steps = 0
        self.good_step = first_step
        """The last step whose weights are known to give a healthy loss."""

    @property
    def is_troubled(self) -> bool:
        return self._bad_steps > 0

    def observe(self, row: Mapping[str, float | None]) -> str | None:
        """Take in one step's metrics. Returns why the run has diverged, if it has."""
        if not row["step"]:
            return None  # The evaluation before training.
        step, loss = int(row["step"]), row["train/loss"]
        if "eval/loss" in row and not _is_finite(row["eval/loss"]):
            return f"The validation loss is not finite at step {step}."
        if loss is None or not _is_finite(loss) or not _is_finite(row["train/grad_norm"]):
            if not self._skips:
                part = "gradient" if _is_finite(loss) else "loss"
                return f"The {part} is not finite at step {step}."
            return self._count_bad(step, "has not been finite")
        if self._margin is not None and loss > self._best + self._margin:
            return self._count_bad(
                step, f"is {loss:.4g}, up from {self._best:.4g}, and has been high"
            )
        self._bad_steps = 0
        # A step's loss is measured before its update, so it vouches for the step before.
        self.good_step = step - 1
        self._recent.append(loss)
        mean = math.fsum(self._recent) / len(self._recent)
        # One lucky batch at the start is not a level that the run has reached.
        self._best = min(self._best, mean) if len(self._recent) == self._patience else mean
        return None

    def _count_bad(self, step: int, symptom: str) -> str | None:
        self._bad_steps += 1
        if self._bad_steps < self._patience:
            return None
        return f"At step {step} the loss {symptom} for {self._bad_steps} steps."


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)

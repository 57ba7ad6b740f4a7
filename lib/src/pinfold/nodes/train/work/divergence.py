"""Telling from the loss curve that a run has gone wrong."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterable, Mapping

from pinfold.nodes.train.spec.run import Run

_NOISE_STEPS, _NOISES = 100, 5
"""The window for the loss's median change, and the multiple of it that a high loss must exceed."""
_LEAST_NOISE_STEPS = 10
_BAD_ENDING_STEPS = 5


class DivergenceGuard:
    """A detector of divergence that reads only the curve, so a resumed run decides the same."""

    def __init__(self, run: Run, first_step: int) -> None:
        self._margin = run.divergence.margin if run.objective_settings.has_falling_loss else None
        self._patience = run.divergence.patience_for(run.train.total_steps)
        self._skips = run.optimizer.skip_nonfinite
        self._recent: collections.deque[float] = collections.deque(maxlen=self._patience)
        self._last_step = run.train.total_steps
        # A cross-entropy's noise is far below the margin. The experiment's own loss has any scale.
        kept = _NOISE_STEPS if run.torch or run.loss else 0
        self._losses: collections.deque[float] = collections.deque(maxlen=kept)
        self._healthy: collections.deque[float] = collections.deque(maxlen=kept)
        self._best = math.inf
        self._bad_steps = 0
        self.good_step = first_step
        """The last step whose weights are known to give a healthy loss."""

    @property
    def is_troubled(self) -> bool:
        return self._bad_steps > 0

    def observe(self, row: Mapping[str, float | None]) -> str | None:
        """Take in one step's metrics, and return why the run has diverged, if it has."""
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
        self._losses.append(loss)
        if self._is_high(loss):
            return self._count_bad(
                step, f"is {loss:.4g}, up from {self._best:.4g}, and has been high"
            )
        self._bad_steps = 0
        # A step's loss is measured before its update, so it vouches for the step before.
        self.good_step = step - 1
        self._recent.append(loss)
        self._healthy.append(loss)
        mean = math.fsum(self._recent) / len(self._recent)
        # One lucky batch at the start is not a level that the run has reached.
        self._best = min(self._best, mean) if len(self._recent) == self._patience else mean
        return None

    def _is_high(self, loss: float) -> bool:
        if self._margin is None or loss <= self._best + self._margin:
            return False
        return loss > self._best + _NOISES * self._noise()

    def _noise(self) -> float:
        """Return how much a healthy loss changes in a step. A blow-up must not pass for noise."""
        if len(self._healthy) >= _LEAST_NOISE_STEPS:
            return _median_change(self._healthy)
        # With so few healthy steps, all steps count, up to the size of a healthy loss.
        return min(_median_change(self._losses), max(map(abs, self._healthy), default=0))

    def _count_bad(self, step: int, symptom: str) -> str | None:
        self._bad_steps += 1
        # A run that ends in a blow-up must not pass for finished.
        has_ended_badly = step == self._last_step and self._bad_steps >= _BAD_ENDING_STEPS
        if self._bad_steps < self._patience and not has_ended_badly:
            return None
        return f"At step {step} the loss {symptom} for {self._bad_steps} steps."


def _median_change(losses: Iterable[float]) -> float:
    changes = [abs(after - before) for before, after in itertools.pairwise(losses)]
    return statistics.median(changes or [0])


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)

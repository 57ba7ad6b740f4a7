"""The learning rate of each step, as a share of its peak."""

import bisect
import itertools
import math
from typing import Literal

from pinfold.spec.components import check_component, check_options
from pinfold.spec.declarations import Declarations, check_parameters
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Count, Fraction, Index

_USUAL_WARMUP, _USUAL_WSDS_DECAY = 0.01, 0.1
_OF_A_SHAPE = ("warmup", "warmup_tokens", "decay", "floor", "restarts")


class Schedule(Declarations):
    """A learning-rate schedule: linear warmup from zero, a plateau if time is left, then decay.

    `wsds` (Wen et al. 2024, "Understanding Warmup-Stable-Decay Learning Rates") decays linearly
    at the end of each of several periods, and starts the next at the peak.
    """

    section = "schedule"
    alternatives = (
        ("warmup", "warmup_tokens"),
        ("warmup_tokens", "warmup"),
        ("function", "options", "inputs", *_OF_A_SHAPE),
    )

    shape: Literal["cosine", "linear", "constant", "wsds"] = "cosine"
    warmup: Fraction | None = None
    """The warmup's share of the first period's steps, rounded down. Default: 0.01."""
    warmup_tokens: Index | None = None
    decay: Fraction | None = None
    """The decay's share of each period, rounded down.

    Default: all that follows the warmup, or in `wsds`, 0.1.
    """
    floor: Fraction | None = None
    """Where the decay ends, as a share of the peak. Default: zero."""
    restarts: tuple[Count, ...] | None = None
    """The token counts, cut to whole steps, at which a `wsds` period ends before the run does."""
    function: str | None = None
    """The `MODULE:NAME` of a `function(step, steps)` that gives the share in place of the above."""
    options: dict | None = None  # type: ignore[type-arg]

    def _check(self) -> None:
        if self.function is not None:
            check_component(self.function, "schedule.function", "mine:inverse_root")
            check_options(self.options or {}, "the schedule")
            check_parameters("the schedule", self.inputs or {}, self.options or {})
            self.check_declarations("the schedule")
            for name in ("shape", *_OF_A_SHAPE):
                if (usual := getattr(Schedule, name)) != getattr(self, name):
                    raise InputError(
                        f"schedule.function gives the whole curve, so schedule.{name} would be "
                        f"ignored. Set it to {str(usual).lower()}."
                    )
        elif self.options:
            raise InputError("schedule.options needs schedule.function.")
        elif self.declares_anything:
            raise InputError("A schedule's inputs, env, tools and network need schedule.function.")
        if self.shape == "constant" and (self.decay is not None or self.floor is not None):
            raise InputError(
                "A constant schedule has no decay: set schedule.decay and schedule.floor to none, "
                "or choose the shape cosine or linear."
            )
        if self.warmup is not None and self.warmup_tokens is not None:
            raise InputError("Give only one of schedule.warmup and schedule.warmup_tokens.")
        if (self.warmup or 0) + (self.decay or 0) > 1:
            raise InputError(
                f"schedule.warmup ({self.warmup}) and schedule.decay ({self.decay}) are shares of "
                "the run, so together they can be at most 1."
            )
        if self.restarts and self.shape != "wsds":
            raise InputError("Only the shape wsds restarts. Set schedule.restarts to none.")
        if self.shape == "wsds" and self.decay is not None and not 0 < self.decay < 0.5:
            raise InputError(
                f"In wsds, schedule.decay must be above 0 and below 0.5, not {self.decay}."
            )

    def resolved(self, steps: int, tokens_per_step: int) -> "Schedule":
        """Return the schedule in a canonical form, so that equal curves have equal settings."""
        if self.function:
            return self
        ends = self.period_ends(steps, tokens_per_step)
        spelled = self.replace(
            floor=self.floor or None,
            decay=self.decay or _USUAL_WSDS_DECAY if self.shape == "wsds" else self.decay,
            restarts=[end * tokens_per_step for end in ends[:-1]] or None,
        )
        is_unsaid = self.warmup is None and self.warmup_tokens is None
        return spelled.replace(warmup=_USUAL_WARMUP) if is_unsaid else spelled

    def period_ends(self, steps: int, tokens_per_step: int) -> list[int]:
        ends = {tokens // tokens_per_step for tokens in self.restarts or ()}
        return [*sorted(end for end in ends if 0 < end < steps), steps]

    def milestones(self, steps: int, tokens_per_step: int) -> list[int]:
        """Return the steps just before and after each decay of `wsds`. Other shapes have none."""
        if self.shape != "wsds":
            return []
        boundaries = set()
        for start, end in itertools.pairwise([0, *self.period_ends(steps, tokens_per_step)]):
            decay = self._decay_tokens(end - start, tokens_per_step)
            boundaries |= {(end * tokens_per_step - decay) // tokens_per_step, end}
        return sorted(boundaries - {0})

    def warmup_steps(self, steps: int, tokens_per_step: int) -> int:
        if self.warmup_tokens is not None:
            return self.warmup_tokens // tokens_per_step
        share = _USUAL_WARMUP if self.warmup is None else self.warmup
        return int(share * self.period_ends(steps, tokens_per_step)[0])

    def share(self, step: int, steps: int, tokens_per_step: int) -> float:
        """Return the share of the peak rate for update number `step`, counted from 1.

        As in Levanter and transformers, a rate follows from the updates before it, so a warmup's
        first rate is zero. `wsds` counts the update's own tokens too, as OLMo does.
        """
        if self.shape == "wsds":
            return self._wsds_share(step, steps, tokens_per_step)
        done, warmup = step - 1, min(steps, self.warmup_steps(steps, tokens_per_step))
        if done < warmup:
            return done / warmup
        decay = min(steps - warmup, steps if self.decay is None else int(self.decay * steps))
        if self.shape == "constant" or done < steps - decay:
            return 1.0
        left = (steps - done) / decay
        return self._above_floor(
            left if self.shape == "linear" else math.sin(math.pi * left / 2) ** 2
        )

    def _wsds_share(self, step: int, steps: int, tokens_per_step: int) -> float:
        ends = [0, *self.period_ends(steps, tokens_per_step)]
        period = bisect.bisect_left(ends, step)
        decay = self._decay_tokens(ends[period] - ends[period - 1], tokens_per_step)
        warmup = self.warmup_tokens or self.warmup_steps(steps, tokens_per_step) * tokens_per_step
        left = min(1.0, (ends[period] - step) * tokens_per_step / max(1, decay))
        return min(self._above_floor(left), step * tokens_per_step / max(1, warmup))

    def _decay_tokens(self, period_steps: int, tokens_per_step: int) -> int:
        return round((self.decay or _USUAL_WSDS_DECAY) * period_steps * tokens_per_step)

    def _above_floor(self, share: float) -> float:
        floor = self.floor or 0.0
        return floor + (1 - floor) * share

"""The optimizer, its learning-rate schedule, and the rule that ends a run gone wrong."""

from typing import Annotated, Literal

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.kinds import Count, Fraction, NonNegative, Positive, Range

Beta = Annotated[float, Range(at_least=0, below=1)]


class AdamW(Spec):
    section = "optimizer"

    lr: Positive
    """The peak learning rate."""
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    """Spares norms and input embeddings."""
    clip: Positive | None = 1.0
    """The largest global gradient norm."""
    skip_nonfinite: bool = False
    """Drop an update whose loss or gradient is not finite, instead of ending the run."""


class Schedule(Spec):
    """Linear warmup from zero, a plateau at the peak if time is left, then the decay."""

    section = "schedule"

    shape: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Fraction = 0.01
    """The share of all steps, rounded down."""
    decay: Fraction | None = None
    """The share of all steps, rounded down. Default: all that follow the warmup."""
    floor: Fraction | None = None
    """Where the decay ends, as a share of the peak. Default: zero."""

    def _check(self) -> None:
        if self.shape == "constant" and (self.decay is not None or self.floor is not None):
            raise InputError(
                "A constant schedule has no decay: set schedule.decay and schedule.floor to none, "
                "or choose the shape cosine or linear."
            )
        if self.warmup + (self.decay or 0) > 1:
            raise InputError(
                f"schedule.warmup ({self.warmup}) and schedule.decay ({self.decay}) are shares of "
                "the run, so together they can be at most 1."
            )


class Divergence(Spec):
    """A run has diverged once its loss stays `margin` above its best for `patience` steps."""

    section = "divergence"

    margin: Positive | None = 1.0
    """In units of the loss. None tolerates any finite loss."""
    patience: Count | None = None
    """Default: a twentieth of the run, from 5 to 200 steps, and at most half the run."""

    def patience_for(self, steps: int) -> int:
        return self.patience or max(1, min(max(5, steps // 20), 200, steps // 2))

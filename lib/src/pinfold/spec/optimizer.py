"""The optimizer, and the rule that ends a run gone wrong."""

from typing import Annotated

from pinfold.spec.base import Spec
from pinfold.spec.components import check_component, check_options
from pinfold.spec.kinds import Count, NonNegative, Positive, Range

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
    skip_outliers: Annotated[int, Range(at_least=4, at_most=2**16)] | None = None
    """Drop an update whose loss or gradient norm is six deviations above the mean of this many
    steps before it. It acts once half as many have been taken."""


class Optimizer(Spec):
    """Any optimizer of the run's engine, which a function builds."""

    section = "optimizer"
    alternatives = (("function", "options"),)

    function: str
    """`MODULE:NAME`. It takes `learning_rate` and returns an optax transformation; with torch, it
    takes `parameters` and `learning_rate`, and returns an optimizer."""
    lr: Positive
    options: dict | None = None  # type: ignore[type-arg]
    """The function's further arguments."""
    clip: Positive | None = 1.0
    skip_nonfinite: bool = False

    def _check(self) -> None:
        check_component(self.function, "optimizer.function", "mine:sign_descent")
        check_options(self.options or {}, "the optimizer")


class Divergence(Spec):
    """A run has diverged once its loss stays `margin` above its best for `patience` steps."""

    section = "divergence"

    margin: Positive | None = 1.0
    """In units of the loss. None tolerates any finite loss."""
    patience: Count | None = None
    """Default: a twentieth of the run, from 5 to 200 steps, and at most half the run."""

    def patience_for(self, steps: int) -> int:
        return self.patience or max(1, min(max(5, steps // 20), 200, steps // 2))

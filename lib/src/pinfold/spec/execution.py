"""How a run is carried out. None of this is in its id: it moves a result by rounding at most."""

from typing import Literal

from pinfold.spec.base import Spec
from pinfold.spec.kinds import Count, Positive

Attention = Literal["auto", "jax_flash", "vanilla", "nvte", "splash"]


class Checkpoints(Spec):
    """Besides these, a run saves one at its start, at its end, and when it is stopped."""

    section = "checkpoints"

    every: Count | None = None
    """In steps."""
    minutes: Positive | None = 10.0
    keep: Count | None = 3
    """How many of the latest to keep. None keeps all."""


class Profiler(Spec):
    """Trace `steps` steps from step `start`, into the run's `profile/` folder."""

    section = "execution.profiler"

    start: Count = 3
    steps: Count = 2


class Execution(Spec):
    section = "execution"

    attention: Attention = "auto"
    """`auto` is `splash` on a TPU and `jax_flash` elsewhere."""
    gradient_checkpointing: bool = True
    microbatch: Count | None = None
    """Rows that one device takes at once. Default: its whole share of the batch."""
    profiler: Profiler | None = None
    trackers: tuple[Literal["wandb", "tensorboard"], ...] = ()

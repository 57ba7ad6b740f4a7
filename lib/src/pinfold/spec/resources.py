"""The hardware that a node asks for, where it is not a training run."""

from pinfold.spec.accelerators import Accelerator
from pinfold.spec.base import Spec
from pinfold.spec.field_types import Count, Positive


class Resources(Spec):
    """The hardware that a function's job asks for in place of the profile's. It is in no id."""

    section = "resources"

    cpus: Count | None = None
    memory_gib: Positive | None = None
    accelerator: str | None = None
    """The accelerator of the job's one node, as in `H100:1`.

    Default: none, whatever the profile gives to training.
    """

    def _check(self) -> None:
        if self.accelerator is not None:
            Accelerator.parse(self.accelerator, self.memory_gib or 1)

"""The sections of a run that name a function of the experiment."""

from typing import ClassVar

from pinfold.spec.components import check_component, check_options
from pinfold.spec.declarations import Declarations, check_parameters


class Function(Declarations):
    shorthand: ClassVar[str | None] = "function"
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (("function", "options", "inputs"),)

    function: str
    """`MODULE:NAME`, in a module beside `launch.py`."""
    options: dict | None = None  # type: ignore[type-arg]
    """Its further arguments."""

    def _check(self) -> None:
        check_component(self.function, f"{self.section}.function", "mine:idea")
        check_options(self.options or {}, self.section)
        check_parameters(self.section, self.inputs or {}, self.options or {})
        self.check_declarations(self.section)


class Transform(Function):
    """`function(row, rng)` may change the tokens and the loss weights of each training row."""

    section = "data.transform"


class Loss(Function):
    """`function(outputs)` returns metrics by name. The one named `loss` is added to the loss."""

    section = "loss"


class Jax(Function):
    """`function(shape, key)` returns the model that Levanter trains."""

    section = "jax"

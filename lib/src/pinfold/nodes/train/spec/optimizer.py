"""The optimizer, and the rule that ends a run gone wrong."""

import fnmatch
import math
from collections.abc import Collection
from typing import Annotated, Literal, NamedTuple

from pinfold.spec.base import Spec
from pinfold.spec.components import check_component, check_options
from pinfold.spec.declarations import Declarations, check_parameters
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Count, NonNegative, Positive, Range

Beta = Annotated[float, Range(at_least=0, below=1)]


class Group(Spec):
    """A group of parameters that are trained differently from the rest."""

    section = "optimizer.groups.NAME"

    match: str
    """Patterns for whole names, such as `*.mlp.*`, with commas between them."""
    lr_scale: Positive = 1.0
    """The factor on the group's learning rate."""
    weight_decay: NonNegative | None = None
    """The group's weight decay. Default: the optimizer's."""
    frozen: bool = False

    def _check(self) -> None:
        if self.frozen and (self.lr_scale != 1 or self.weight_decay is not None):
            raise InputError(f"The group {brief(self.match)} is frozen: it has no rate or decay.")

    @property
    def patterns(self) -> list[str]:
        return [pattern.strip() for pattern in self.match.split(",")]

    def holds(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.patterns)


class Treatment(NamedTuple):
    """The combined settings of all the groups that hold one parameter."""

    lr_scale: float
    weight_decay: float
    frozen: bool


class Stepping(Spec):
    """The settings that every optimizer has."""

    section = "optimizer"

    lr: NonNegative
    """The peak learning rate. At 0 the weights stay as they are, which makes a run a control."""
    clip: Positive | None = 1.0
    """The largest global gradient norm."""
    skip_nonfinite: bool = False
    """Whether to drop an update whose loss or gradient is not finite, instead of ending the run."""
    skip_outliers: Annotated[int, Range(at_least=4, at_most=2**16)] | None = None
    """The number of recent steps against which an update is judged an outlier, and dropped.

    An outlier's loss or gradient norm is six standard deviations above their mean. The check starts
    once half as many steps have been taken.
    """
    groups: dict[str, Group] | None = None

    def treatment(self, name: str, decays: bool = False) -> Treatment:
        """Return how the parameter with this name is trained, given the groups that hold it.

        `decays` says whether the optimizer's own weight decay applies, where no group sets one.
        """
        groups = {key: group for key, group in (self.groups or {}).items() if group.holds(name)}
        group_decays = {
            key: group.weight_decay
            for key, group in groups.items()
            if group.weight_decay is not None
        }
        if len(set(group_decays.values())) > 1:
            raise InputError(
                f"The groups {' and '.join(group_decays)} give {name} different weight decays. "
                "Narrow one."
            )
        return Treatment(
            math.prod(group.lr_scale for group in groups.values()),
            next(iter(group_decays.values()), getattr(self, "weight_decay", 0.0) * decays),
            any(group.frozen for group in groups.values()),
        )

    def check_groups(self, names: Collection[str]) -> None:
        """Raise InputError if a pattern matches none of the trainable names, or all are frozen."""
        for key, group in (self.groups or {}).items():
            for pattern in group.patterns:
                if fnmatch.filter(names, pattern):
                    continue
                shown = [*list(names)[:4], *list(names)[4:][-2:]]
                raise InputError(
                    f"optimizer.groups.{key}: {pattern!r} matches no trained parameter. A pattern "
                    f"covers a whole name, such as {', '.join(shown)}."
                )
        if not [name for name in names if not self.treatment(name).frozen]:
            raise InputError("optimizer.groups freezes every parameter. Leave some to train.")


class AdamW(Stepping):
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    """The weight decay, which skips norms, biases and input embeddings."""


class Muon(Stepping):
    """Muon (Jordan et al. 2024) for the blocks' matrices, and AdamW for all else."""

    momentum: Beta = 0.95
    scaling: Literal["original", "match_adamw"] = "original"
    """How updates are scaled. `match_adamw` (Liu et al. 2025) lets AdamW's rates carry over."""
    adam_lr: Positive | None = None
    """AdamW's learning rate. Default: a tenth of `lr`, or with `match_adamw` all of it."""
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1

    def _check(self) -> None:
        if self.adam_lr and not self.lr:
            raise InputError("At an optimizer.lr of 0 nothing is trained. Unset optimizer.adam_lr.")

    @property
    def adam_share(self) -> float:
        """The ratio of AdamW's learning rate to Muon's."""
        usual = 0.1 if self.scaling == "original" else 1.0
        return self.adam_lr / self.lr if self.adam_lr else usual

    def update_scale(self, outputs: int, inputs: int) -> float:
        """Return the factor by which a matrix's orthogonalized update is multiplied."""
        if self.scaling == "original":
            return math.sqrt(max(1, outputs / inputs))
        return 0.2 * math.sqrt(max(outputs, inputs))


class Optimizer(Stepping, Declarations):
    """Any optimizer of the run's engine, which a function builds."""

    alternatives = (("function", "options", "inputs"),)

    function: str
    """The `MODULE:NAME` of the function that builds the optimizer.

    With Levanter, it takes `learning_rate` and returns an optax transformation. With torch, it
    takes `parameters` and `learning_rate`, and returns an optimizer.
    """
    options: dict | None = None  # type: ignore[type-arg]
    """The function's further arguments."""

    def _check(self) -> None:
        check_component(self.function, "optimizer.function", "mine:sign_descent")
        check_options(self.options or {}, "the optimizer")
        check_parameters("the optimizer", self.inputs or {}, self.options or {})
        self.check_declarations("the optimizer")


class Divergence(Spec):
    """The test for divergence: the loss stays `margin` above its best for `patience` steps."""

    section = "divergence"

    margin: Positive | None = 1.0
    """How far the loss may rise above its best. None tolerates any finite loss."""
    patience: Count | None = None
    """The number of steps for which the loss may stay too high.

    Default: a twentieth of the run, from 5 to 200 steps, and at most half the run.
    """

    def patience_for(self, steps: int) -> int:
        return self.patience or max(1, min(max(5, steps // 20), 200, steps // 2))

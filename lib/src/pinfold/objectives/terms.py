"""The experiment's own loss term and metrics. Arrays are those of the run's engine."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError, brief
from pinfold.spec.loading import load_function

TERM = "loss_term"
_OURS = re.compile(r"loss_term|loss_with_padding|aux_loss|grad_norm|lr|skipped")


@dataclass(frozen=True)
class TokenOutputs:
    """The outputs that a loss term gets for packed rows, with an array row per predicted token."""

    logits: Any
    targets: Any
    losses: Any
    weights: Any
    """Each token's relative weight in the loss. On Levanter, some are zero."""
    parameters: Mapping[str, Any]
    """The trained parameters by name."""


class Terms:
    def __init__(self, run: Run) -> None:
        self._name = run.get("loss.function")
        self._prefix = run.objective_settings.metric_prefix
        self._function = load_function(run.calls["loss"]) if run.loss else lambda _: {}

    def __call__(self, outputs: Any) -> dict[str, Any]:
        """Return the function's values by their logged names. Each is a scalar, or one per row."""
        returned, wanted = self._function(outputs), tuple(outputs.losses.shape)
        if not isinstance(returned, Mapping):
            raise self._error(
                f'returned {brief(returned)}. Return a dict, such as {{"loss": term}}'
            )
        for name, value in returned.items():
            if not re.fullmatch(r"\w+", str(name)) or self._is_taken(name):
                raise self._error(f"cannot name a metric {brief(name)}. Choose another word")
            if (shape := tuple(getattr(value, "shape", ()))) not in ((), wanted):
                raise self._error(
                    f"gave {name} the shape {shape}. Give one value, or the shape of outputs.losses"
                )
        return {TERM if name == "loss" else name: value for name, value in returned.items()}

    def _is_taken(self, name: str) -> bool:
        return bool(_OURS.fullmatch(name) or (self._prefix and name.startswith(self._prefix)))

    def _error(self, what: str) -> InputError:
        return InputError(f"The loss {self._name} {what}.")

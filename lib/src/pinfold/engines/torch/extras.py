"""What an optimizer of the experiment needs in a checkpoint, beside its state's tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

Saved = tuple[dict[str, Any], list[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class _Slot:
    """A placeholder for a tensor in the outline of an optimizer's state."""

    shape: tuple[int, ...]
    dtype: Any


class Extras:
    def __init__(self, optimizer: Any, parameters: dict[str, Any]) -> None:
        self._optimizer = optimizer
        self._parameters = parameters
        self._built = [dict(group) for group in optimizer.param_groups]

    def saved(self) -> Saved:
        """Return an outline of each parameter's state, the groups' changes, and any counters."""
        states = {
            name: self._optimizer.state.get(tensor) for name, tensor in self._parameters.items()
        }
        changed = [
            {
                key: value
                for key, value in group.items()
                if key not in built or value is not built[key] or torch.is_tensor(value)
            }
            for group, built in zip(self._optimizer.param_groups, self._built, strict=True)
        ]
        counters = {k: v for k, v in vars(self._optimizer).items() if isinstance(v, int | float)}
        return {name: _outline(state) for name, state in states.items() if state}, changed, counters

    def restore(
        self, outlines: dict[str, Any], changed: list[Any], counters: dict[str, Any]
    ) -> None:
        """Recreate the optimizer's state from its outline, by a step on zero gradients.

        torch makes state only in a step. The weights and the state's values must be loaded next.
        """
        for parameter in map(self._parameters.__getitem__, outlines):
            parameter.grad = torch.zeros_like(parameter)
        if outlines:
            self._optimizer.step()
            self._optimizer.zero_grad()
        for name, outline in outlines.items():
            _complete(
                self._optimizer.state[self._parameters[name]], outline, self._parameters[name]
            )
        groups = zip(self._optimizer.param_groups, self._built, changed, strict=True)
        for group, built, changes in groups:
            group.clear()
            group.update(built | changes)
        vars(self._optimizer).update(counters)


def _outline(state: Any) -> Any:
    return tree_map_only(
        torch.Tensor, lambda tensor: _Slot(tuple(tensor.shape), tensor.dtype), state
    )


def _complete(state: dict[str, Any], outline: dict[str, Any], parameter: Any) -> None:
    """Make a state match its outline, since some entries appear only after several steps.

    Entries that the first step made are kept, because they are sharded correctly.
    """

    def blank(slot: _Slot) -> Any:
        if slot.shape == parameter.shape:
            return torch.zeros_like(parameter, dtype=slot.dtype)
        return torch.zeros(slot.shape, dtype=slot.dtype, device=parameter.device)

    made = dict(state)
    state.clear()
    for key, wanted in outline.items():
        is_made = key in made and _outline(made[key]) == wanted
        state[key] = made[key] if is_made else tree_map_only(_Slot, blank, wanted)

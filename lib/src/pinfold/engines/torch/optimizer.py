"""A run's optimizer, with state that a checkpoint can fill in place."""

from typing import Any

import torch

from pinfold.project.signature import Call
from pinfold.spec.optimizer import AdamW
from pinfold.spec.run import Run
from pinfold.spec.task import Task
from pinfold.worker.components import load_component


def build_optimizer(model: Any, run: Run, task: Task) -> Any:
    """Each group has its `lr_scale`: the share of the schedule's rate that it gets."""
    settings = run.optimizer
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if isinstance(settings, AdamW):
        return _adamw(trained, settings, task)
    make, options = load_component(Call.of_optimizer(settings, run.traits.optimizer_parameters))
    optimizer = make(list(trained.values()), settings.lr, **options)
    for group in optimizer.param_groups:
        group["lr_scale"] = float(group["lr"]) / settings.lr
    return optimizer


class Extras:
    """What another optimizer needs in a checkpoint, beside the state of each parameter."""

    def __init__(self, optimizer: Any, model: Any) -> None:
        self._optimizer = optimizer
        self._parameters = dict(model.named_parameters())
        self._built = [dict(group) for group in optimizer.param_groups]

    def saved(self) -> tuple[list[str], list[dict[str, Any]]]:
        """The parameters that have state, and what the optimizer has changed in its groups."""
        state = self._optimizer.state
        changed = [
            {
                key: value
                for key, value in group.items()
                if key not in built or value is not built[key] or torch.is_tensor(value)
            }
            for group, built in zip(self._optimizer.param_groups, self._built, strict=True)
        ]
        return [name for name, one in self._parameters.items() if state.get(one)], changed

    def restore(self, names: list[str], changed: list[dict[str, Any]]) -> None:
        """torch makes state only in a step. The weights and that state must then be loaded."""
        for parameter in map(self._parameters.__getitem__, names):
            parameter.grad = torch.zeros_like(parameter)
        if names:
            self._optimizer.step()
            self._optimizer.zero_grad()
        groups = zip(self._optimizer.param_groups, self._built, changed, strict=True)
        for group, built, theirs in groups:
            group.clear()
            group.update(built | theirs)


def _adamw(trained: dict[str, Any], settings: AdamW, task: Task) -> Any:
    groups = [
        {
            "params": [p for name, p in trained.items() if task.decays(name, p) == decays],
            "lr_scale": 1.0,
            "weight_decay": settings.weight_decay * decays,
        }
        for decays in (True, False)
    ]
    betas = (settings.beta1, settings.beta2)
    optimizer = torch.optim.AdamW(groups, betas=betas, eps=settings.eps, fused=True)
    # torch makes these at the first step, and its own way to have them sooner counts as a step.
    for parameter in trained.values():
        optimizer.state[parameter] = {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer

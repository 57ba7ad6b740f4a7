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


def allocate_state(optimizer: Any) -> None:
    """torch makes it at the first step. All that this step changes must then be loaded over."""
    for parameter in (one for group in optimizer.param_groups for one in group["params"]):
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()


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

"""Training the model that a task of the experiment builds."""

import functools
from typing import Any, cast

from pinfold.engines.torch.engine import TorchEngine
from pinfold.engines.torch.optimizer import Trained
from pinfold.engines.torch.roles import parameters_of
from pinfold.spec.errors import InputError
from pinfold.spec.task import Task, Torch


class TaskEngine(TorchEngine):
    @functools.cached_property
    def _task(self) -> Task:
        return cast(Torch, self._run.torch).load()

    def _build(self, weights: str | None) -> Any:
        run, task = self._run, self._task
        model, name = task.build(run), type(task).__name__
        built = sum(one.numel() for one in model.parameters())
        was_counted = run.model.is_custom and type(task).parameters is Task.parameters
        if not was_counted and built != run.parameters:
            raise InputError(
                f"{name} built {built:,} parameters, and the run was planned with "
                f"{run.parameters:,}. Correct its model, or its method `parameters`."
            )
        if run.is_exported and not hasattr(model, "logits"):
            raise InputError(
                f"To be exported, the model of {name} needs a method `logits`. Add it, or set "
                "model.architecture=custom."
            )
        return model

    def _trainable(self) -> dict[str, Trained]:
        described = parameters_of(self.model)
        return {
            name: Trained(one, described[name].role, self._task.decays(name, one))
            for name, one in self.model.named_parameters()
            if one.requires_grad
        }

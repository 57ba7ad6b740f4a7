"""Training the model that a task of the experiment builds."""

import functools
from typing import Any, cast

import torch

from pinfold.engines.torch.batches import Batch
from pinfold.engines.torch.engine import TorchEngine
from pinfold.engines.torch.optimizer import Trained
from pinfold.engines.torch.roles import parameters_of
from pinfold.nodes.train.spec.task import Task, Torch
from pinfold.spec.errors import InputError


class TaskEngine(TorchEngine):
    @functools.cached_property
    def _task(self) -> Task:
        return cast(Torch, self._run.torch).load()

    def _build(self) -> Any:
        """Build the whole model on the CPU, so that a seed gives the same weights anywhere."""
        run, task = self._run, self._task
        torch.manual_seed(run.train.seed)
        model, name = task.build(run), type(task).__name__
        built = sum(tensor.numel() for tensor in model.parameters())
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

    def _place(self, model: Any, weights: str | None) -> None:
        if not self._layout.is_sharded:  # FSDP has moved each shard itself.
            model.to(self._device)

    def _logits(self, row: Any, places: Any) -> Any:
        return self.model.logits(row)[0][places]

    def _gradients(self, step: int, parts: list[Batch], weight: float) -> dict[str, Any]:
        sums = super()._gradients(step, parts, weight)
        if self._promises_no_noise and self._has_drawn():
            raise InputError(
                f"{type(self._task).__name__}.depends_on_placement says no, and its model draws "
                "random numbers. Have it return True."
            )
        return sums

    @functools.cached_property
    def _promises_no_noise(self) -> bool:
        return not self._run.depends_on_placement

    def _has_drawn(self) -> bool:
        """Return whether the device's generator has moved since the last microbatch seeded it."""
        is_gpu = self._device.type == "cuda"
        state = torch.cuda.get_rng_state(self._device) if is_gpu else torch.get_rng_state()
        fresh = torch.Generator(self._device).manual_seed(torch.initial_seed())
        return not torch.equal(state, fresh.get_state())

    def _trainable(self) -> dict[str, Trained]:
        described = parameters_of(self.model)
        return {
            name: Trained(tensor, described[name].role, self._task.decays(name, tensor))
            for name, tensor in self.model.named_parameters()
            if tensor.requires_grad
        }

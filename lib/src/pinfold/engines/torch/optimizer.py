"""A run's optimizer, with state that a checkpoint can fill in place."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from pinfold.engines.torch.devices import local
from pinfold.engines.torch.extras import Extras
from pinfold.nodes.train.spec.optimizer import AdamW, Muon, Optimizer
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.inventory import Role
from pinfold.spec.loading import load_function


class Trained(NamedTuple):
    tensor: Any
    role: Role
    decays: bool
    is_transposed: bool = False


class Parameters(list[Any]):
    """What an optimizer's function gets: a list of the trained tensors, and the same by name."""

    def __init__(self, named: dict[str, Any]) -> None:
        super().__init__(named.values())
        self.named = named


class Stepper:
    """A run's torch optimizers. Each group's `lr_scale` is its share of the schedule's rate."""

    def __init__(self, run: Run, trained: Mapping[str, Trained]) -> None:
        settings = run.optimizer
        self.extras: Extras | None = None
        if isinstance(settings, Optimizer):
            self._optimizers = [_own(run, settings, trained)]
            self.extras = Extras(self._optimizers[0], {n: t.tensor for n, t in trained.items()})
        elif isinstance(settings, Muon):
            matrices = {name: param for name, param in trained.items() if param.role == "matrix"}
            rest = {name: param for name, param in trained.items() if name not in matrices}
            # One for each matrix, so that a step that may be undone copies one at a time.
            self._optimizers = [_muon(settings, {name: each}) for name, each in matrices.items()]
            self._optimizers += [_adamw(settings, rest, settings.adam_share)] if rest else []
        else:
            self._optimizers = [_adamw(settings, trained, 1.0)]

    def state_of(self, tensor: Any) -> dict[str, Any]:
        return next(
            filter(None, (optimizer.state.get(tensor) for optimizer in self._optimizers)), {}
        )

    def step(self, lr: float, is_skipped: Any = None) -> None:
        """Update the weights, unless a flag on the device says to skip the step.

        Only an experiment's own optimizer waits for the flag, since it may keep state on the host.
        """
        if self.extras and is_skipped:
            return
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]
                for tensor in group["params"] if group.get("our_decay") else ():
                    tensor.detach().mul_(1 - group["lr"] * group["our_decay"])
            if is_skipped is None or self.extras:
                optimizer.step()
            elif isinstance(optimizer, torch.optim.AdamW):
                # The fused kernel then does nothing, as when a loss scaler finds an overflow.
                optimizer.grad_scale, optimizer.found_inf = None, is_skipped.float()
                optimizer.step()
            else:
                _step_unless(is_skipped, optimizer)


def _step_unless(is_skipped: Any, optimizer: Any) -> None:
    """Take a step, and put the old weights and state back if it is to be skipped."""
    changing = [
        local(tensor)
        for weight, state in optimizer.state.items()
        for tensor in (weight, *state.values())
    ]
    before = [tensor.clone() for tensor in changing]
    optimizer.step()
    for old, new in zip(before, changing, strict=True):
        new.copy_(old.where(is_skipped, new))


def _own(run: Run, settings: Optimizer, trained: Mapping[str, Trained]) -> Any:
    parameters = Parameters({name: param.tensor for name, param in trained.items()})
    peak = settings.lr or 1.0  # Only each group's share of this is kept.
    optimizer = load_function(run.calls["optimizer"])(parameters, peak)
    treatments = {param.tensor: settings.treatment(name) for name, param in trained.items()}
    groups = []
    for group in optimizer.param_groups:
        share = float(group["lr"]) / peak
        if not settings.groups:
            group["lr_scale"] = share
            groups.append(group)
            continue
        treated = ((tensor, *treatments[tensor][:2]) for tensor in group["params"])
        for part in _grouped((tensor, share * scale, decay) for tensor, scale, decay in treated):
            # What an optimizer calls weight decay varies, so a group's is applied apart.
            groups.append(group | {"our_decay": part.pop("weight_decay")} | part)
    optimizer.param_groups[:] = groups
    return optimizer


def _adamw(settings: AdamW | Muon, trained: Mapping[str, Trained], share: float) -> Any:
    treated = (
        (param.tensor, *settings.treatment(name, param.decays)[:2])
        for name, param in trained.items()
    )
    groups = _grouped((tensor, share * scale, decay) for tensor, scale, decay in treated)
    betas = (settings.beta1, settings.beta2)
    optimizer = torch.optim.AdamW(groups, betas=betas, eps=settings.eps, fused=True)
    # torch makes these at the first step, and its own way to have them sooner counts as a step.
    for tensor, *_ in trained.values():
        optimizer.state[tensor] = {
            "step": torch.zeros((), device=tensor.device),
            "exp_avg": torch.zeros_like(tensor),
            "exp_avg_sq": torch.zeros_like(tensor),
        }
    return optimizer


def _muon(settings: Muon, trained: Mapping[str, Trained]) -> Any:
    def treated(name: str, param: Trained) -> tuple[Any, float, float]:
        """Return a matrix with its share of the rate and its decay, corrected for torch's scale.

        torch applies Muon's original scale, and takes a matrix's rows for its outputs.
        """
        scale, decay, _ = settings.treatment(name, param.decays)
        sides = param.tensor.shape[::-1] if param.is_transposed else param.tensor.shape
        torch_scale = settings.replace(scaling="original").update_scale(*param.tensor.shape)
        correction = settings.update_scale(*sides) / torch_scale
        return param.tensor, scale * correction, decay / correction

    groups = _grouped(treated(name, param) for name, param in trained.items())
    optimizer = torch.optim.Muon(groups, momentum=settings.momentum)
    for tensor, *_ in trained.values():
        optimizer.state[tensor] = {"momentum_buffer": torch.zeros_like(tensor)}
    return optimizer


def _grouped(tensors: Iterable[tuple[Any, float, float]]) -> list[dict[str, Any]]:
    """Group the tensors that have the same share of the rate and the same weight decay."""
    members = collections.defaultdict(list)
    for tensor, *treatment in tensors:
        members[tuple(treatment)].append(tensor)
    return [
        {"params": params, "lr_scale": scale, "weight_decay": decay}
        for (scale, decay), params in members.items()
    ]

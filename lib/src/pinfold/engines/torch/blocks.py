"""Finding a model's blocks, which are the units of compiling, recomputing and sharding."""

from typing import Any

import torch

from pinfold.spec.errors import InputError


def blocks_of(model: Any, is_task: bool = False) -> Any:
    """Return a task's first list of modules, or the largest list of a model of transformers.

    The first list of the latter may be, say, a vision tower's.
    """
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    if not is_task:
        lists.sort(key=lambda modules: -sum(p.numel() for p in modules.parameters()))
    if not (blocks := next(iter(lists), None)):
        raise InputError("The model must keep its blocks in a torch.nn.ModuleList.")
    return blocks

"""What each parameter of a torch model is for."""

import re
from typing import Any

import torch

from pinfold.spec.inventory import Parameter, Role


def parameters_of(model: Any) -> dict[str, Parameter]:
    tables = {id(one.weight) for one in model.modules() if isinstance(one, torch.nn.Embedding)}
    head = getattr(model, "get_output_embeddings", lambda: None)()

    def role(name: str, parameter: Any) -> Role:
        if parameter.ndim != 2:
            return "other"
        if id(parameter) in tables:
            return "embedding"
        if head is not None:
            return "head" if parameter is head.weight else "matrix"
        # A task's model says only by its names.
        if "embed" in name:
            return "embedding"
        return "head" if re.match(r"(lm_)?head\b", name) else "matrix"

    return {
        name: Parameter(tuple(one.shape), role(name, one), one.requires_grad)
        for name, one in model.named_parameters()
    }

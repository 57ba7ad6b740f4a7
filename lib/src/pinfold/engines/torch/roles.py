"""What each parameter of a torch model is for."""

import re
from typing import Any

import torch

from pinfold.engines.torch.computed import own_parameters
from pinfold.spec.inventory import Parameter, Role


def parameters_of(model: Any) -> dict[str, Parameter]:
    embeddings = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    tables = {id(table) for module in embeddings for table in module.parameters(recurse=False)}
    head = getattr(model, "get_output_embeddings", lambda: None)()

    def role(name: str, parameter: Any) -> Role:
        if parameter.ndim != 2:
            return "other"
        if id(parameter) in tables:
            return "embedding"
        if head is not None:
            return "head" if parameter is own_parameters(head).get("weight") else "matrix"
        # In a task's model, only the parameters' names tell their roles.
        if "embed" in name:
            return "embedding"
        return "head" if re.match(r"(lm_)?head\b", name) else "matrix"

    return {
        name: Parameter(tuple(tensor.shape), role(name, tensor), tensor.requires_grad)
        for name, tensor in model.named_parameters()
    }

"""Parameters that a module's code reads through a function, under unchanged names.

`torch.nn.utils.parametrize` does the same, but renames the parameters, and so their checkpoints.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any


def compute_on_access(module: Any, functions: Mapping[str, Callable[[Any], Any]]) -> None:
    """Make `module.NAME` return a function of that parameter, for each name in `functions`.

    `named_parameters` and `state_dict` still give the parameters themselves.
    """
    if functions:
        module.parameter_functions = dict(functions)
        module.__class__ = _with_properties(module.__class__, tuple(functions))


def own_parameters(module: Any) -> dict[str, Any]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


@functools.cache  # Blocks share a compiled program only if their modules' classes are the same.
def _with_properties(base: type, names: tuple[str, ...]) -> type:
    def reader(name: str) -> property:
        return property(lambda module: module.parameter_functions[name](module._parameters[name]))

    # transformers finds a family's source file through its classes' modules.
    members = {"__module__": base.__module__} | {name: reader(name) for name in names}
    return type(base.__name__, (base,), members)

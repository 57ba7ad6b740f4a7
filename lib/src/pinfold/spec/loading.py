"""Importing a function that a node's settings name."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pinfold.spec.components import is_built_in, module_of
from pinfold.spec.errors import InputError, PinfoldError, brief, describe_error
from pinfold.spec.python_source import parse
from pinfold.spec.signature import Call, checked_options


def load_function(call: Call) -> Callable[..., Any]:
    """Return the function with its inputs and options bound. It needs only its leading arguments.

    The options are checked again, since JSON has made a list of each tuple.
    """
    name = module_of(call.function)
    module = importlib.import_module(name)
    local_file = Path(sys.path[0], f"{name}.py")
    if (
        not is_built_in(name)
        and local_file.exists()
        and getattr(module, "__file__", "") != str(local_file)
    ):
        raise PinfoldError(f"Python has a module named {name}. Rename {local_file.name}.")
    file = Path(inspect.getfile(module))
    options = checked_options(call, parse(file.read_bytes(), file.name))
    inputs = {parameter: Path(path) for parameter, path in call.inputs.items()}
    return functools.partial(getattr(module, call.function.partition(":")[2]), **inputs, **options)


def load_class(component: str, setting: str) -> type:
    """Import the class that a setting names as `MODULE:CLASS`."""
    module, _, name = component.partition(":")
    try:
        loaded = getattr(importlib.import_module(module), name)
    except PinfoldError:
        raise
    except Exception as error:
        raise InputError(f"{setting}: cannot load {component}. {describe_error(error)}") from error
    if not isinstance(loaded, type):
        raise InputError(f"{setting}: {component} must be a class, and is {brief(loaded)}.")
    return loaded

"""Components: the code that a setting names as `MODULE:NAME`.

A component is imported by name, so a node's id holds only the components that the node uses.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import NODE_SCHEME

_COMPONENT = re.compile(r"(pinfold(\.\w+)+|(?!\d)\w+):(?!\d)\w+")


def check_component(text: str, setting: str, example: str) -> None:
    """Raise InputError unless text is `MODULE:NAME`, for a top-level module or the harness's."""
    if not _COMPONENT.fullmatch(text):
        is_in_a_package = re.fullmatch(r"\w+(\.\w+)+:\w+", text) and not text.count(".py:")
        raise InputError(
            f"{setting} must be MODULE:NAME, as in {example}, not {brief(text)}."
            + (" Import it in a module beside launch.py, and name that." if is_in_a_package else "")
        )


def check_options(options: Mapping[str, object], owner: str) -> None:
    for name, value in options.items():
        if not _is_plain(value):
            raise InputError(
                f"The option {name} of {owner} is {brief(value)}. An option holds finite numbers, "
                "text, booleans, None, and lists and dicts of those. A file or a node belongs in "
                "inputs, where its content counts."
            )


def module_of(component: str) -> str:
    return component.partition(":")[0]


def is_built_in(component: str) -> bool:
    return component.startswith("pinfold.")


def _is_plain(value: object) -> bool:
    """Return whether a value survives a round trip through JSON, with tuples counted as lists."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return not (isinstance(value, str) and value.startswith(NODE_SCHEME))


def component_of(code: Any) -> str:
    """Return the `MODULE:NAME` of a class or a function."""
    return f"{code.__module__}:{code.__name__}"

"""Checking a component's options against its function's signature, without running its module."""

import ast
import builtins
import contextlib
import importlib.util
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pinfold.spec import python_source
from pinfold.spec.components import module_of
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.field_types import FieldType

_TYPE_NAMES = {
    **{name: getattr(builtins, name) for name in ("int", "float", "bool", "str", "tuple", "list")},
    **{name: getattr(typing, name) for name in ("Literal", "Optional")},
}
_IN_A_TYPE = (ast.Name, ast.Constant, ast.Subscript, ast.Tuple, ast.BinOp, ast.BitOr, ast.Load)


@dataclass(frozen=True)
class Call:
    """How the harness will call a function."""

    owner: str
    function: str
    leading: tuple[str, ...]
    """The names of the arguments that the harness passes first, by position."""
    inputs: Mapping[str, str]
    options: Mapping[str, Any]
    supplied: tuple[str, ...] = ()
    """The further arguments that are passed by name to a function of the harness."""

    @classmethod
    def of_section(cls, section: Any, owner: str, *leading: str) -> "Call":
        """Return the call that a run's section describes with its `function` and `options`."""
        return cls(owner, section.component, leading, section.inputs or {}, section.options or {})


def checked_options(call: Call, module: ast.Module) -> dict[str, Any]:
    """Return the options converted to their parameters' types, less those that repeat a default.

    A function that is imported or assigned has no signature to read, so only its worker can check
    its options.
    """
    options = dict(sorted(call.options.items()))
    if (function := _definition(call, module)) is None:
        return options
    where, arguments, first = f"{call.owner}: {call.function}", function.args, len(call.leading)
    positional = [*arguments.posonlyargs, *arguments.args]
    if len(positional) < first and not (arguments.vararg or function.decorator_list):
        raise InputError(f"{where} must first take {' and '.join(call.leading)}.")
    taken = {arg.arg: what for arg, what in zip(positional, call.leading, strict=False)}
    named = {arg.arg: arg for arg in [*positional[first:], *arguments.kwonlyargs]}
    defaults = dict(zip(positional[::-1], arguments.defaults[::-1], strict=False))
    defaults |= {
        a: d for a, d in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if d
    }
    for name in (*call.inputs, *call.supplied, *options):
        if name in taken:
            raise InputError(f"{where} gets {taken[name]} as {name}. Rename the other.")
        if name not in named and not (arguments.kwarg or function.decorator_list):
            choices = list_choices(name, named) if named else "It takes no others."
            raise InputError(f"{where} has no parameter {name!r}. {choices}")
    for name, parameter in named.items():
        is_given = name in (*call.inputs, *call.supplied, *options)
        if not (is_given or parameter in defaults or function.decorator_list):
            raise InputError(f"{where} needs {name}. Give it in options, or a file in inputs.")
    for name in options.keys() & named.keys():
        label, parameter = f"The option {name} of {call.owner}", named[name]
        options[name] = _as_annotated(options[name], parameter.annotation, label)
        with contextlib.suppress(KeyError, ValueError):
            is_default = repr(ast.literal_eval(defaults[parameter])) == repr(options[name])
            if is_default and not function.decorator_list:
                del options[name]
    return options


def require_importable(owner: str, trees: Mapping[str, ast.Module]) -> None:
    """Raise InputError if a module's top-level import names a package that is not installed."""
    for file, tree in trees.items():
        for name in {
            dotted.partition(".")[0] for dotted in python_source.imported_names(tree, False)
        }:
            if f"{name}.py" not in trees and not importlib.util.find_spec(name):
                raise InputError(
                    f"{owner}: {file} imports {name}, which is not installed. Add its package to "
                    "the dependencies, and run `uv run pinfold lock`."
                )


def _definition(call: Call, module: ast.Module) -> ast.FunctionDef | None:
    name = call.function.partition(":")[2]
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    statements = (node for node in module.body if not isinstance(node, ast.FunctionDef))
    variables = (n for node in statements for n in ast.walk(node) if isinstance(n, ast.Name))
    if any(variable.id == name and isinstance(variable.ctx, ast.Store) for variable in variables):
        return None
    if name in functions:
        return functions[name]
    for node in ast.walk(module):
        if isinstance(node, ast.AsyncFunctionDef) and node.name == name:
            raise InputError(f"{call.owner}: {name} is async. Call it from a plain function.")
        bound = (getattr(node, "asname", None), getattr(node, "name", None), getattr(node, "id", 0))
        if name in bound or "*" in bound:
            return None
    choices = list_choices(name, functions) if functions else "It defines none."
    file = f"{module_of(call.function)}.py"
    raise InputError(f"{call.owner}: {file} has no function {name!r}. {choices}")


def _as_annotated(value: object, annotation: ast.expr | None, label: str) -> Any:
    if annotation is None:
        return value
    if any(getattr(n, "id", getattr(n, "attr", "")) == "Path" for n in ast.walk(annotation)):
        if value is None:
            return None
        raise InputError(f"{label} is a Path. Move it to inputs, where its content counts.")
    if not all(isinstance(node, _IN_A_TYPE) for node in ast.walk(annotation)):
        return value
    try:
        written = eval(ast.unparse(annotation), {"__builtins__": {}}, _TYPE_NAMES)
        is_list = typing.get_origin(written) is list
        kind = FieldType.of(tuple[typing.get_args(written)[0], ...] if is_list else written)  # type: ignore[misc]
    except (NameError, TypeError, ValueError):  # A type that a setting cannot have.
        return value
    is_mixed = typing.get_origin(written) is tuple and ... not in typing.get_args(written)
    is_known = kind.base in (int, float, bool, str) and all(type(c) is str for c in kind.choices)
    if is_mixed or not is_known:
        return value
    is_text = isinstance(value, str) and kind.base is not str  # As --set gives every value.
    checked = kind.check(kind.parse(str(value)) if is_text else value, label)
    return list(checked) if is_list else checked

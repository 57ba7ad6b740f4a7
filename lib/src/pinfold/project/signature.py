"""Holding an artifact against its function's signature, without running any of the module."""

import ast
import builtins
import contextlib
import importlib.util
import typing
from collections.abc import Mapping
from typing import Any

from pinfold.project import source
from pinfold.spec.artifact import Artifact
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.kinds import Kind

_TYPE_NAMES = {
    **{name: getattr(builtins, name) for name in ("int", "float", "bool", "str", "tuple", "list")},
    **{name: getattr(typing, name) for name in ("Literal", "Optional")},
}
_IN_A_TYPE = (ast.Name, ast.Constant, ast.Subscript, ast.Tuple, ast.BinOp, ast.BitOr, ast.Load)


def checked_options(artifact: Artifact, module: ast.Module) -> dict[str, Any]:
    """Each as its parameter's type has it, and without those that only repeat a default.

    A function that is imported or assigned has no signature to read, and only its worker can tell.
    """
    options, inputs = dict(artifact.options or {}), artifact.inputs or {}
    if (function := _definition(artifact, module)) is None:
        return options
    where, arguments = f"{artifact.name}: {artifact.function}", function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    if not positional:
        raise InputError(f"{where} must take the folder to write into as its first parameter.")
    named = {one.arg: one for one in [*positional[1:], *arguments.kwonlyargs]}
    defaults = dict(zip(positional[::-1], arguments.defaults[::-1], strict=False))
    defaults |= {
        a: d for a, d in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if d
    }
    for name in (*inputs, *options):
        if name == positional[0].arg:
            raise InputError(f"{where} gets the folder to write into as {name}. Rename the other.")
        if name not in named and not (arguments.kwarg or function.decorator_list):
            choices = list_choices(name, named) if named else "It takes only its folder."
            raise InputError(f"{where} has no parameter {name!r}. {choices}")
    for name, parameter in named.items():
        is_given = name in inputs or name in options
        if not (is_given or parameter in defaults or function.decorator_list):
            raise InputError(f"{where} needs {name}. Give it in inputs or in options.")
    for name in options.keys() & named.keys():
        label, parameter = f"The option {name} of {artifact.name}", named[name]
        options[name] = _as_annotated(options[name], parameter.annotation, label)
        with contextlib.suppress(KeyError, ValueError):
            if repr(ast.literal_eval(defaults[parameter])) == repr(options[name]):
                del options[name]
    return options


def require_importable(artifact: Artifact, trees: Mapping[str, ast.Module]) -> None:
    """What the modules import as they load. An accelerator's packages may be elsewhere."""
    for file, tree in {} if artifact.resources.accelerator else trees.items():
        for name in {one.partition(".")[0] for one in source.imported_names(tree, False)}:
            if f"{name}.py" not in trees and not importlib.util.find_spec(name):
                raise InputError(
                    f"{artifact.name}: {file} imports {name}, which is not installed. Add its "
                    "package to the dependencies, and run `uv run pinfold lock`."
                )


def _definition(artifact: Artifact, module: ast.Module) -> ast.FunctionDef | None:
    name = artifact.function.partition(":")[2]
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    if name in functions:
        return functions[name]
    for node in ast.walk(module):
        if isinstance(node, ast.AsyncFunctionDef) and node.name == name:
            raise InputError(f"{artifact.name}: {name} is async. Call it from a plain function.")
        bound = (getattr(node, "asname", None), getattr(node, "name", None), getattr(node, "id", 0))
        if name in bound or "*" in bound:
            return None
    choices = list_choices(name, functions) if functions else "It defines none."
    raise InputError(f"{artifact.name}: {artifact.module}.py has no function {name!r}. {choices}")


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
        kind = Kind.of(tuple[typing.get_args(written)[0], ...] if is_list else written)  # type: ignore[misc]
    except (NameError, TypeError, ValueError):  # A type that a setting cannot have.
        return value
    is_mixed = typing.get_origin(written) is tuple and ... not in typing.get_args(written)
    is_known = kind.base in (int, float, bool, str) and all(type(c) is str for c in kind.choices)
    if is_mixed or not is_known:
        return value
    checked = kind.check(value, label)
    return list(checked) if is_list else checked

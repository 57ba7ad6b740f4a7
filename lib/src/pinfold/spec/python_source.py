"""Python source as it counts in an id: what it does and imports, without comments or layout."""

import ast
import hashlib
import re
import warnings
from collections.abc import Container, Iterator, Mapping

from pinfold.spec.errors import InputError

_REACHING_ANY_DOCSTRING = {
    *("__doc__", "getdoc", "help", "pydoc", "doctest", "__dict__", "__globals__"),
    *("globals", "locals", "eval", "exec", "modules", "import_module", "__import__"),
}
_READING_SOURCE = {"getsource", "getsourcelines", "getcomments", "linecache"}


def parse(source: bytes, name: object) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid Python: {error}.") from None


def fingerprints(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the fingerprint of each of the experiment's modules that one node can import.

    A docstring counts unless no code can read it. Libraries read those of the classes and the
    functions that they are given, as pydantic does for a schema.
    """
    trees = {name: parse(content, name) for name, content in files.items()}
    passed_on = {name for tree in trees.values() for name in _names_used_as_values(tree)}
    named = {name for tree in trees.values() for name in _all_names(tree)}
    if named & _READING_SOURCE:
        return {name: hashlib.sha256(content).hexdigest()[:16] for name, content in files.items()}
    modules = {name.removesuffix(".py") for name in files}
    reaches_all = bool(named & _REACHING_ANY_DOCSTRING or passed_on & modules)

    def has_readable_text(node: ast.AST) -> bool:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return reaches_all or bool(node.decorator_list) or node.name in passed_on
        return reaches_all or isinstance(node, ast.ClassDef)

    digests = {}
    for name, tree in trees.items():
        owners = (node for node in ast.walk(tree) if has_readable_text(node))
        digests[name] = fingerprint(
            tree, {id(node) for owner in owners for node in ast.walk(owner)}
        )[:16]
    return digests


def fingerprint(tree: ast.Module, counted: Container[int] = ()) -> str:
    """Hash what a module does. Of its docstrings, only the nodes whose `id` is `counted` count.

    `ast.dump` would not do, since its text differs between versions of Python.
    """
    digest = hashlib.sha256()
    waiting: list[object] = [tree]
    while waiting:
        part = waiting.pop()
        if isinstance(part, ast.Constant):
            digest.update(f"={part.value!a};".encode())
        elif isinstance(part, ast.AST):
            fields = [(n, v) for n, v in ast.iter_fields(part) if v is not None and v != []]
            digest.update(f"{type(part).__name__}({','.join(n for n, _ in fields)})".encode())
            waiting += [value for _, value in fields]
        elif isinstance(part, list):
            items = [item for item in part if not _says_nothing(item, counted)]
            digest.update(f"[{len(items)}]".encode())
            waiting += items
        else:
            digest.update(f"{part!a};".encode())
    return digest.hexdigest()


def _all_names(tree: ast.Module) -> Iterator[str]:
    """Yield the module's names, except in its command line's description, which no worker shows."""
    shown = {id(node.value) for node in ast.walk(tree) if _is_description(node)}  # type: ignore[attr-defined]
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute | ast.alias) and id(node) not in shown:
            yield _name_of(node)


def _names_used_as_values(tree: ast.Module) -> Iterator[str]:
    """Yield the names of what the code does more with than call it or take an attribute of it."""
    nodes = list(ast.walk(tree))
    in_place = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    in_place |= {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    originals = {node.asname: node.name for node in nodes if isinstance(node, ast.alias)}
    for node in nodes:
        is_read = isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
        if is_read and id(node) not in in_place:
            yield from {name := _name_of(node), originals.get(name, name)}


def _name_of(node: ast.AST) -> str:
    return str(getattr(node, "id", None) or getattr(node, "attr", None) or vars(node)["name"])


def imported_names(tree: ast.Module, lazily_too: bool = True) -> Iterator[str]:
    """Yield the dotted names that a module imports.

    `from a import b` gives both `a` and `a.b`, since `b` may be a module.
    """
    for node in ast.walk(tree) if lazily_too else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sets_variables(tree: ast.Module) -> bool:
    """Whether a module may change an environment variable."""
    return bool(
        re.search(r"putenv|environ(\.(setdefault|update)|\[.*\] =| \|=)", ast.unparse(tree))
    )


def quoted_names(tree: ast.Module) -> Iterator[str]:
    """Yield each string literal that is passed to a call, as to `import_module` or as `engine=`."""
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            if isinstance(argument, ast.Constant) and isinstance(argument.value, str):
                yield argument.value


def names_imported_by_call(tree: ast.Module) -> Iterator[str]:
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        called = getattr(call.func, "id", getattr(call.func, "attr", None))
        if called in ("import_module", "__import__") and call.args:
            yield from [str(call.args[0].value)] if isinstance(call.args[0], ast.Constant) else ()


def _says_nothing(node: object, counted: Container[int]) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return (is_text and id(node) not in counted) or isinstance(node, ast.Pass)


def _is_description(node: ast.AST) -> bool:
    return isinstance(node, ast.keyword) and ast.unparse(node) == "description=__doc__"

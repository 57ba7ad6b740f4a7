"""Python source as it counts in an id: what it does and imports, without comments or layout."""

import ast
import hashlib
import warnings
from collections.abc import Iterator

from pinfold.spec.errors import InputError

_READS_DOCSTRINGS = ("__doc__", "getdoc")


def parse(source: bytes, name: object) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid Python: {error}.") from None


def fingerprint(tree: ast.Module, with_docstrings: bool = False) -> str:
    """Not of `ast.dump`, whose text differs between versions of Python."""
    found = hashlib.sha256()
    waiting: list[object] = [tree]
    while waiting:
        part = waiting.pop()
        if isinstance(part, ast.Constant):
            found.update(f"={part.value!a};".encode())
        elif isinstance(part, ast.AST):
            fields = [(n, v) for n, v in ast.iter_fields(part) if v is not None and v != []]
            found.update(f"{type(part).__name__}({','.join(n for n, _ in fields)})".encode())
            waiting += [value for _, value in fields]
        elif isinstance(part, list):
            items = [one for one in part if with_docstrings or not _says_nothing(one)]
            found.update(f"[{len(items)}]".encode())
            waiting += items
        else:
            found.update(f"{part!a};".encode())
    return found.hexdigest()


def reads_docstrings(tree: ast.Module) -> bool:
    """But for a description of the module's own command line, which no worker shows."""
    shown = {id(node.value) for node in ast.walk(tree) if _is_description(node)}  # type: ignore[attr-defined]
    return any(
        getattr(node, "id", getattr(node, "attr", None)) in _READS_DOCSTRINGS
        for node in ast.walk(tree)
        if id(node) not in shown
    )


def imported_names(tree: ast.Module, lazily_too: bool = True) -> Iterator[str]:
    """Dotted. Of `from a import b`, both `a` and `a.b`, since b may be a module."""
    for node in ast.walk(tree) if lazily_too else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def quoted_names(tree: ast.Module) -> Iterator[str]:
    """Text that is passed to a call, as a name is to `import_module` or as `engine=`."""
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        for given in (*call.args, *(keyword.value for keyword in call.keywords)):
            if isinstance(given, ast.Constant) and isinstance(given.value, str):
                yield given.value


def names_imported_by_call(tree: ast.Module) -> Iterator[str]:
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        called = getattr(call.func, "id", getattr(call.func, "attr", None))
        if called in ("import_module", "__import__") and call.args:
            yield from [str(call.args[0].value)] if isinstance(call.args[0], ast.Constant) else ()


def _says_nothing(node: object) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Pass)


def _is_description(node: ast.AST) -> bool:
    return isinstance(node, ast.keyword) and ast.unparse(node) == "description=__doc__"

"""The experiment's own modules that a torch worker imports. They count in a run's id."""

import ast
from collections.abc import Iterator
from pathlib import Path

from pinfold.pins.project import read_text
from pinfold.spec.errors import InputError


def modules_of(first: str, experiment: Path) -> dict[str, str]:
    """Source by file name, with one kind of line end. The worker is given no other module."""
    if not (experiment / f"{first}.py").is_file():
        raise InputError(f"torch.task: there is no {first}.py in {experiment}.")
    found: dict[str, str] = {}
    waiting = [first]
    while waiting:
        name = waiting.pop()
        file = experiment / f"{name}.py"
        if name == "launch":
            raise InputError(
                "A torch task cannot be in launch.py or import it, since then every edit there "
                "would start each run anew. Move what it needs into a module of its own."
            )
        if file.is_file() and file.name not in found:
            found[file.name] = read_text(file)
            waiting += _imported(found[file.name], file)
        elif not file.is_file() and any((experiment / name).glob("*.py")):
            raise InputError(
                f"The torch task imports the folder {name}/, which would not reach the worker. "
                "Put its modules beside launch.py, or lock it as a dependency."
            )
    return dict(sorted(found.items()))


def _imported(source: str, file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} is not valid Python: {error}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]

"""The experiment's own modules that a torch worker imports. They count in a run's id."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from pinfold.pins.project import read_text
from pinfold.spec.errors import InputError
from pinfold.spec.task import Task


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


def idle_methods(task: type[Task], sources: Iterable[str]) -> list[str]:
    """A task's own methods that neither the harness nor these modules call."""
    own = [one for one in task.__mro__ if one not in Task.__mro__]
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    # Not any attribute: `run.optimizer` is no use of a method of that name.
    owners = {"self", "cls", "super()", "task", *(one.__name__ for one in own)}
    used = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).split(".")[-1] in owners
    }
    return [
        name
        for one in own
        for name, value in vars(one).items()
        if (callable(value) or isinstance(value, classmethod | property))
        and not (name.startswith("_") or hasattr(Task, name) or name in used)
    ]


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

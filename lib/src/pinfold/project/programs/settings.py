"""What a manifest says of its tools, their channels, and its second environments."""

import re
from typing import Any, NamedTuple, NoReturn

from pinfold.project.project import MANIFEST, Project
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.paths import check_path

_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,99}")
_PYTHON = re.compile(r"(?:==)?\s*(3\.(\d+))(\.\d+|\.\*)?")
_OLDEST_PYTHON = 10
"""The oldest minor version of Python 3 in which a function's runner and its guard work."""
_KEYS = (
    "accelerators",
    "built-wheels",
    "channels",
    "environments",
    "follows",
    "frozen",
    "published",
    "tools",
)


class Environment(NamedTuple):
    python: str | None
    """The versions of Python that it allows, as `3.11.*`, or None for the experiment's Python."""
    dependencies: list[str]


def channels_of(project: Project) -> list[str]:
    channels = project.setting("tool", "pinfold", "channels")
    if channels is None:
        return ["conda-forge"]
    if not (channels and _is_list_of_text(channels)):
        _refuse(project, "[tool.pinfold]", 'channels = ["conda-forge"], with names or URLs')
    for channel in channels:
        check_path(channel, "A channel")
        if re.search(r"://.*/t/[^/]+/", channel):
            raise InputError(
                "A channel's URL holds a token, which would end up in the lock. Take it out, and "
                "put the part up to the channel's name into CONDA_CHANNEL_ALIAS."
            )
    return [channel.strip().rstrip("/") for channel in channels]


def tools_of(project: Project) -> dict[str, str]:
    """Return the versions that the manifest allows of each conda package, by its name."""
    table, example = _table(project, "tools"), 'a version for each package, as in jq = "1.8.*"'
    tools = {name.lower(): wanted for name, wanted in table.items()}
    if not all(_NAME.fullmatch(name) and isinstance(tools[name], str) for name in tools):
        _refuse(project, "[tool.pinfold.tools]", example)
    # To conda, a bare 1.8 means exactly 1.8.0, which few people expect.
    return {
        name: re.sub(r"^(\d[\d.]*)$", r"\1.*", wanted.strip() or "*")
        for name, wanted in sorted(tools.items())
    }


def environments_of(project: Project) -> dict[str, Environment]:
    environments = {}
    for name, table in sorted(_table(project, "environments").items()):
        heading = f"[tool.pinfold.environments.{name}]"
        if not _NAME.fullmatch(name):
            _refuse(project, heading, "a name of lower-case letters, digits and . _ -")
        is_known = isinstance(table, dict) and table.keys() <= {"python", "dependencies"}
        if not (is_known and _is_list_of_text(table.get("dependencies", []))):
            _refuse(project, heading, 'only python = "3.11" and dependencies = ["numpy<2"]')
        python = None
        if "python" in table:
            match = isinstance(table["python"], str) and _PYTHON.fullmatch(table["python"].strip())
            if not match or int(match[2]) < _OLDEST_PYTHON:
                _refuse(project, heading, f'python in quotes, as "3.{_OLDEST_PYTHON}" or later')
            python = match[1] + (match[3] or ".*")
        environments[name] = Environment(python, list(table.get("dependencies", [])))
    return environments


def check_keys(project: Project) -> None:
    """Refuse a misspelt key, since a table that is ignored would leave its tools unpinned."""
    for key in project.setting("tool", "pinfold") or ():
        if key not in _KEYS:
            where = f"[tool.pinfold] in {project.folder / MANIFEST}"
            raise InputError(f"{where} has no setting {key!r}. {list_choices(key, _KEYS)}")


def _table(project: Project, key: str) -> dict[str, Any]:
    table = project.setting("tool", "pinfold", key)
    if not isinstance(table, dict | None):
        _refuse(project, "[tool.pinfold]", f"{key} as a table, under [tool.pinfold.{key}]")
    return table or {}


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _refuse(project: Project, heading: str, takes: str) -> NoReturn:
    raise InputError(f"{heading} in {project.folder / MANIFEST} takes {takes}.")

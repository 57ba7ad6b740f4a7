"""What a function of the experiment declares that it uses. The guard denies it all else."""

import json
import keyword
import os
import platform
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pinfold.guard.policy import Policy
from pinfold.guard.variables import RESERVED
from pinfold.spec.base import Spec
from pinfold.spec.components import is_built_in
from pinfold.spec.errors import InputError, brief
from pinfold.spec.paths import check_path

RUN_SECTIONS = ("optimizer", "schedule", "data.transform", "loss", "jax", "torch")
"""The sections of a run that can name the experiment's code."""
SECRET, UNSET = "secret", "unset"
"""What stands for a variable in an id, in place of its value in quotes."""
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_PROGRAM = re.compile(r"\w[\w.+-]*")
_KEY = re.compile(rf"(?:(?:answers\.[^.]+|{'|'.join(RUN_SECTIONS)})\.)?(inputs|env|tools)\.(.+)")


class Declarations(Spec):
    """The settings that every function of the experiment has, for what it reads and runs."""

    inputs: dict[str, str] | None = None
    """Files, folders, URLs or nodes, by the name of their parameter. They count by content."""
    env: tuple[str, ...] | None = None
    """The environment variables that it sees. They count by value, and secrets by name."""
    tools: tuple[str, ...] | None = None
    """The programs that it runs, by their names on the PATH. They count by their bytes."""
    network: bool = False
    """Whether it may use the network. What it fetches is not in its id."""

    @property
    def is_guarded(self) -> bool:
        """Whether it names the experiment's code, and not the harness's or none."""
        function = getattr(self, "function", None) or getattr(self, "task", None)
        return bool(function) and not is_built_in(str(function))

    @property
    def declares_anything(self) -> bool:
        return bool(self.inputs or self.env or self.tools or self.network)

    def check_declarations(self, owner: str) -> None:
        for name, path in (self.inputs or {}).items():
            if "/" in name:
                raise InputError(f"{owner} cannot have an input named {name!r}. Leave out the /.")
            check_path(path, f"The input {name} of {owner}")
        for name in self.env or ():
            if not _VARIABLE.fullmatch(name):
                # Not the whole text, which may go on with a secret's value.
                shown = brief(name.partition("=")[0] + ("=..." if "=" in name else ""))
                raise InputError(
                    f"The env of {owner} holds {shown}. Give only each variable's name, as in "
                    'env=["SITE"], and export its value.'
                )
            if name in RESERVED:
                raise InputError(
                    f"The env of {owner} cannot hold {name}, which pinfold sets for a function. "
                    "Declare files in inputs, and programs in tools."
                )
        for name in self.tools or ():
            if not _PROGRAM.fullmatch(name):
                raise InputError(
                    f"The tools of {owner} hold {brief(name)}. Give only each program's name, as "
                    'in tools=["jq"], and put its folder on your PATH.'
                )


def check_parameters(owner: str, inputs: Mapping[str, str], options: Mapping[str, Any]) -> None:
    """Check that a function's inputs and options can all be passed to it by name."""
    for name in (*inputs, *options):
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise InputError(f"{owner} has {brief(name)}, which cannot name a parameter.")
        if name in inputs and name in options:
            raise InputError(f"{owner} has {name} as an input and as an option. Keep one.")


def key_of(setting: str) -> str:
    """Return the name that a declared thing has among a record's `inputs`, and in its closure."""
    return setting.removeprefix("torch.")


def split_key(key: str) -> tuple[str, str]:
    """Return `inputs`, `env` or `tools`, and the declared name. Both are empty for other keys."""
    match = _KEY.fullmatch(key)
    return (match[1], match[2]) if match else ("", "")


def declaring_sections(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sections of a node's JSON that can declare things, by their settings' prefix."""
    if "function" in spec:
        judges = {f"answers.{name}.": one for name, one in (spec.get("answers") or {}).items()}
        return {"": spec} | judges
    sections = {path: spec.get(path) for path in RUN_SECTIONS}
    sections["data.transform"] = spec["data"].get("transform")
    return {f"{path}.": section for path, section in sections.items() if section}


def opens_network(spec: Mapping[str, Any]) -> bool:
    return any(section.get("network") for section in declaring_sections(spec).values())


def recorded_variables(inputs: Mapping[str, str]) -> dict[str, str | None]:
    """Return the values of the variables in a node's id, but for secrets. None means unset."""
    return {
        split_key(key)[1]: None if value == UNSET else json.loads(value)
        for key, value in inputs.items()
        if split_key(key)[0] == "env" and value != SECRET
    }


def policy_for(sections: Iterable[Declarations], folder: Path, **fields: Any) -> Policy:
    """Return the guard's policy for these functions, on this machine, with these other fields."""
    sections = list(sections)
    variables = sorted({name for section in sections for name in section.env or ()})
    tools = {name: find_tool(name) for section in sections for name in section.tools or ()}
    network = fields.pop("network", False) or any(section.network for section in sections)
    return Policy(
        folder=str(folder),
        tools=tools,
        variables=variables,
        hidden_variables=[name for name in os.environ if name not in variables],
        outer_path=os.environ.get("PATH", ""),
        network=network,
        **fields,
    )


def find_tool(name: str) -> str:
    if not (path := shutil.which(name)):
        raise InputError(
            f"The program {name} is in tools, and is not on the PATH of {platform.node()}. "
            "Install it there."
        )
    return os.path.abspath(path)

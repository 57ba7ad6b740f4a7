"""What a function of the experiment declares that it uses. The guard denies it all else."""

import contextlib
import json
import keyword
import os
import platform
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypedDict

from pinfold.guard.policy import Policy
from pinfold.guard.variables import RESERVED
from pinfold.spec.base import Spec
from pinfold.spec.components import check_component, check_options, is_built_in
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Use
from pinfold.spec.paths import check_path

SECRET, UNSET = "secret", "unset"
"""The markers that stand for an environment variable in an id, in place of its quoted value."""
LOCKED_TOOL = "conda: "
"""The start of a tool's entry in an id, if the tool comes from the lock and not from the PATH."""
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_PROGRAM = re.compile(r"\w[\w.+-]*")


class InstalledTool(TypedDict):
    """A locked tool on this machine."""

    prefix: str
    programs: list[str]
    """The names of its programs, which lie in the prefix's `bin`."""


class Declarations(Spec):
    """The settings that every function of the experiment has, for what it reads and runs."""

    inputs: Annotated[dict[str, str] | None, Use.PATH] = None
    """Files, folders, URLs or nodes, by the name of their parameter. They count by content."""
    env: Annotated[tuple[str, ...] | None, Use.NOT_IN_ID] = None
    """The environment variables that the function sees. They count by value, secrets by name."""
    tools: Annotated[tuple[str, ...] | None, Use.NOT_IN_ID] = None
    """The programs that the function runs, by name: locked conda packages, or else on the PATH."""
    network: Annotated[bool, Use.IN_ID_IF_SET] = False
    """Whether the function may use the network. What it fetches is not in its id."""

    @property
    def component(self) -> str | None:
        """The `MODULE:NAME` of the code that these declarations are for, if any is named."""
        return getattr(self, "function", None)

    @property
    def is_guarded(self) -> bool:
        """Whether the code is the experiment's own. The harness's code runs without the guard."""
        return self.component is not None and not is_built_in(self.component)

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
                # Show only the name, because a secret's value may follow the `=`.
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


class Function(Declarations):
    """A section that names a function of the experiment, with its options."""

    shorthand: ClassVar[str | None] = "function"
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (("function", "options", "inputs"),)

    function: str
    """The function's `MODULE:NAME`, in a module beside `launch.py`."""
    options: dict | None = None  # type: ignore[type-arg]
    """The function's further arguments."""

    def _check(self) -> None:
        check_component(self.component or "", f"{self.section}.function", "mine:idea")
        check_options(self.options or {}, self.section)
        check_parameters(self.section, self.inputs or {}, self.options or {})
        self.check_declarations(self.section)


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


def split_key(node_class: type[Spec], key: str) -> tuple[str, str]:
    """Split a key such as `loss.env.SITE` into `inputs`, `env` or `tools`, and the declared name.

    Both parts are empty for any other key, such as `tasks.env.source` for a task named `env`.
    """
    for match in re.finditer(r"(?:^|\.)(inputs|env|tools)(?=\.(.+))", key):
        if not (section := key[: match.start()]):
            return match[1], match[2]
        with contextlib.suppress(InputError):  # The key is no setting of this class.
            field = node_class.type_at(section)
            if not field.named and any(issubclass(cls, Declarations) for cls in field.classes):
                return match[1], match[2]
    return "", ""


def declared_values(node_class: type[Spec], inputs: Mapping[str, str], what: str) -> dict[str, str]:
    """Return what a node's id holds for each of its `env` or of its `tools`, by name."""
    keys = {key: split_key(node_class, key) for key in inputs}
    return {name: inputs[key] for key, (declared, name) in keys.items() if declared == what}


def recorded_variables(node_class: type[Spec], inputs: Mapping[str, str]) -> dict[str, str | None]:
    """Return the values of the variables in a node's id, but for secrets. None means unset."""
    return {
        name: None if value == UNSET else json.loads(value)
        for name, value in declared_values(node_class, inputs, "env").items()
        if value != SECRET
    }


def policy_for(
    sections: Iterable[Declarations],
    folder: Path,
    locked: Mapping[str, InstalledTool],
    **fields: Any,
) -> Policy:
    """Return the guard's policy for these functions, on this machine, with these other fields."""
    sections = list(sections)
    variables = sorted({name for section in sections for name in section.env or ()})
    names = sorted({name for section in sections for name in section.tools or ()})
    installed = [locked[name] for name in names if name in locked]
    tools = {n: f"{tool['prefix']}/bin/{n}" for tool in installed for n in tool["programs"]}
    tools |= {name: find_tool(name) for name in names if name not in locked}
    network = fields.pop("network", False) or any(section.network for section in sections)
    return Policy(
        folder=str(folder),
        tools=tools,
        tool_prefixes=[tool["prefix"] for tool in installed],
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
            "Lock it under [tool.pinfold.tools], or install it there."
        )
    return os.path.abspath(path)

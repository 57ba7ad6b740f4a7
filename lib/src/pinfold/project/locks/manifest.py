"""The parts of a manifest that `pinfold lock` writes, so that `uv run` asks the index for little.

uv resolves every extra and every entry of `environments`, and `exclude-newer` hides all files on an
index that gives no dates. So accelerators are in no extra, the platforms are one entry, and exact
versions do the work of a date.
"""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pinfold.project.locks.lock import BUILDER, Lock, Locked
from pinfold.project.project import ACCELERATORS, MANIFEST, Project, monorepo_root
from pinfold.spec.errors import InputError

OWN_WHEELS = ".wheels"
_BEGIN = "# Written by `pinfold lock`, so that `uv run` resolves to requirements.lock. Do not edit."
_BLOCK = re.compile(rf"(?ms)^{re.escape(_BEGIN)}\n.*?^constraint-dependencies = \[$.*?^\]\n?")
_UV_TABLE = re.compile(r"(?ms)^\[tool\.uv\][^\n]*\n.*?(?=\n*^\[|\n*\Z)")
_GENERATED = {"exclude-newer", "constraint-dependencies", "build-constraint-dependencies"}
_EMPTY_EXTRA = "The launcher installs these, from [tool.pinfold.accelerators]."


def wheels_folder(project_folder: Path) -> Path:
    """Return the folder that `pinfold packages pull` fills. uv fails if it does not exist."""
    root = monorepo_root(project_folder)
    return root / "shared/wheels" if root else project_folder / OWN_WHEELS


def make_wheels_folder(project_folder: Path) -> None:
    folder = wheels_folder(project_folder)
    if not folder.exists():
        folder.mkdir()
        (folder / ".gitignore").write_text("*\n!.gitignore\n")


def has_generated_block(project: Project) -> bool:
    return bool(_BLOCK.search(project.text))


def needless_demands(project: Project) -> list[str]:
    """Return the settings that make `uv run` ask an index for more than it installs."""
    settings = project.setting("tool", "uv") or {}
    demands = {
        "exclude-newer": settings.get("exclude-newer"),
        "environments": _are_several(settings.get("environments")),
        **{
            name: project.setting("project", "optional-dependencies", name) for name in ACCELERATORS
        },
    }
    return [name for name, is_set in demands.items() if is_set]


def manifest_for(project: Project, packages: Iterable[Locked]) -> str:
    """Return the project's manifest as it is committed beside a lock of these packages."""
    import tomlkit

    if not project.setting("project", "name"):
        raise InputError(f"{project.folder / MANIFEST} has no [project] with a name. Restore it.")
    document: Any = tomlkit.parse(_with_block(project, packages))
    extras = document["project"].get("optional-dependencies", {})
    for name in filter(extras.get, ACCELERATORS):
        pinfold_table = document["tool"].setdefault("pinfold", tomlkit.table(is_super_table=True))
        listed = tomlkit.item(project.accelerators[name])
        pinfold_table.setdefault("accelerators", tomlkit.table())[name] = listed.multiline(True)
        extras[name] = tomlkit.array().comment(_EMPTY_EXTRA)
    settings = document["tool"]["uv"]
    if _are_several(markers := settings.get("environments")):
        either = " or ".join(f"({marker})" for marker in markers)
        settings["environments"] = tomlkit.item([either]).multiline(True)
    # A table that tomlkit adds has no blank line after it.
    return re.sub(r"(?m)^\]\n\[", "]\n\n[", tomlkit.dumps(document))


def constraints(packages: Iterable[Locked]) -> list[str]:
    """Return exact version constraints, with markers only where several versions are locked."""
    lock = Lock(tuple(package for package in packages if not package.from_url))
    versions = lock.versions
    lines = {p.pin + (f" ; {p.marker}" if "," in versions[p.name] else "") for p in lock.packages}
    return sorted(lines, key=lambda line: line.split("=="))


def _are_several(markers: object) -> bool:
    return isinstance(markers, list) and len(markers) > 1


def _with_block(project: Project, packages: Iterable[Locked]) -> str:
    generated = _BLOCK.search(project.text)
    user_settings = project.with_text(_BLOCK.sub("", project.text)).setting("tool", "uv") or {}
    if taken := _GENERATED & user_settings.keys():
        raise InputError(
            f"`pinfold lock` writes or rules out {' and '.join(sorted(taken))}. Remove that from "
            f"{project.folder / MANIFEST}, and state any bounds in its dependencies."
        )
    wheels = os.path.relpath(wheels_folder(project.folder), project.folder)
    hashes = "".join(f'        "{value}",\n' for value in BUILDER.hashes)
    block = "".join(
        [
            f"{_BEGIN}\n",
            # A project's own find-links is kept, and `pull` says what to add to it.
            "" if "find-links" in user_settings else f"find-links = [{json.dumps(wheels)}]\n",
            "build-constraint-dependencies = [\n",
            f'    {{ requirement = "{BUILDER.pin}", hashes = [\n{hashes}    ] }},\n]\n',
            "constraint-dependencies = [\n",
            *(f"    {json.dumps(line)},\n" for line in constraints(packages)),
            "]\n",
        ]
    )
    text = project.text
    if generated:
        return text[: generated.start()] + block + text[generated.end() :]
    if table := _UV_TABLE.search(text):
        before, after = text[: table.end()].rstrip("\n"), text[table.end() :].lstrip("\n")
        return f"{before}\n\n{block}" + (f"\n{after}" if after else "")
    return f"{text.rstrip()}\n\n[tool.uv]\n{block}"

"""The published results of a monorepo: `experiments/EXPERIMENT/published/NAME.json`."""

import ast
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, cast

import msgspec

from pinfold.project.locks.entries import Publication
from pinfold.project.locks.lock import Lock
from pinfold.project.project import LOCK, MANIFEST, Project, monorepo_root, read_text
from pinfold.spec import python_source
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.node import check_published_name
from pinfold.store.documents import damaged, decode
from pinfold.store.location import Location

PUBLISHED = "published"
_RESTORE_IT = "Restore it with git."


def file_of(root: Path, name: str) -> Path:
    experiment, _, result = check_published_name(name).partition("/")
    return root / "experiments" / experiment / PUBLISHED / f"{result}.json"


def published_files(root: Path) -> list[Path]:
    return sorted(root.glob(f"experiments/*/{PUBLISHED}/*.json"))


def name_of(file: Path) -> str:
    return f"{file.parents[1].name}/{file.stem}"


def read_publication(file: Path) -> Publication:
    document = decode(read_text(file).encode(), Location.parse(file), ())
    try:
        msgspec.convert(document, Publication)
    except msgspec.ValidationError as error:
        raise damaged(file, str(error).replace("`", ""), _RESTORE_IT) from None
    if document["name"] != name_of(file):
        raise damaged(file, f"it describes {document['name']}", "Move it back, or publish again.")
    return cast(Publication, {key: value for key, value in document.items() if key != "format"})


def latest(root: Path | None, name: str) -> Publication:
    if root and file_of(root, name).exists():
        return read_publication(file_of(root, name))
    names = list(map(name_of, published_files(root))) if root else []
    near = [other for other in names if other.startswith(name.partition("/")[0])] or names
    choices = list_choices(name, near[:30]) if names else "Nothing has been."
    raise InputError(f"{name} has not been published in this repository. {choices}")


def locked_versions(root: Path) -> Iterator[tuple[str, Publication]]:
    """Yield each version that an experiment's lock fixes, after that experiment's name."""
    for file in sorted(root.glob(f"experiments/*/{LOCK}")):
        for publication in Lock.read(file.parent).entries.get("published", {}).values():
            yield file.parent.name, publication


def names_used_by(project: Project) -> list[str]:
    """Return the results that the manifest lists, and those that the code names in quotes."""
    listed = project.setting("tool", "pinfold", "published") or []
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise InputError(
            f"published under [tool.pinfold] in {project.folder / MANIFEST} takes a list of names, "
            'as in ["exp199/cooldown"].'
        )
    names = set(listed)
    for file in project.folder.glob("*.py"):
        if b"published" in (source := file.read_bytes()):
            names.update(_names_in(python_source.parse(source, file)))
    return sorted(map(check_published_name, names))


def _names_in(tree: ast.Module) -> Iterator[str]:
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if getattr(call.func, "id", getattr(call.func, "attr", None)) == "published":
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            texts = (str(node.value) for node in given if isinstance(node, ast.Constant))
            yield from (text for text in texts if "/" in text)


def lock_publications(
    project: Project, names: Collection[str], previous: Lock, moves: Collection[str]
) -> dict[str, Publication]:
    """Return the version of each result to lock: the one that was locked, unless it must move."""
    locked: dict[str, Any] = {}
    for name in names:
        if name not in moves and (kept := previous.entries.get("published", {}).get(name)):
            locked[name] = kept
        else:
            newest = latest(monorepo_root(project.folder), name).items()
            locked[name] = {key: value for key, value in newest if key not in ("final", "lineage")}
    return locked

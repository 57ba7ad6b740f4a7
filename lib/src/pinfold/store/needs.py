"""What a stored node has read of other stored nodes, as its record tells it."""

from collections.abc import Iterable, Mapping
from typing import Any

from pinfold.nodes.registry import class_of_stored
from pinfold.spec.field_types import Use
from pinfold.spec.walking import PathSetting, paths_in
from pinfold.store.outputs import StoredPath
from pinfold.store.records import Record
from pinfold.store.runs import NodeFolder, Store, is_artifact


def path_settings(stored: Mapping[str, Any]) -> dict[str, PathSetting]:
    """Return the paths in a stored node's `spec`, by setting. A parent run is in its lineage."""
    settings = paths_in(class_of_stored(stored), stored["spec"])
    return {name: setting for name, setting in settings.items() if setting.use is not Use.RUN}


def stored_inputs(record: Mapping[str, Any]) -> dict[str, StoredPath]:
    """By setting, what a node reads of other stored nodes."""
    found = {
        name: StoredPath.parse(setting.path) for name, setting in path_settings(record).items()
    }
    if parent := record.get("lineage"):
        part = f"checkpoints/step-{parent['step']}"
        found["train.init.run"] = StoredPath(parent.get("path", ""), parent["id"], part, False)
    return {setting: one for setting, one in found.items() if one}


def home_of(folder: NodeFolder, record: Record) -> Store:
    """The store that holds both runs and artifacts."""
    return NodeFolder(folder.store.location).store if is_artifact(record) else folder.store


def ancestry(folders: Iterable[NodeFolder]) -> list[tuple[NodeFolder, Record]]:
    """These nodes and all that they came from, each after its inputs. Lost ones are left out."""
    found: dict[str, tuple[NodeFolder, Record]] = {}
    seen: set[str] = set()

    def add(folder: NodeFolder) -> None:
        if folder.location.name in seen or not (record := folder.status().record):
            return
        seen.add(folder.location.name)
        for one in stored_inputs(record).values():
            add(one.found_from(home_of(folder, record)))
        found[folder.location.name] = folder, record

    for folder in folders:
        add(folder)
    return list(found.values())

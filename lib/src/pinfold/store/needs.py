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
    """Return the paths that a node reads within other stored nodes, by setting."""
    paths = {
        name: StoredPath.parse(setting.path) for name, setting in path_settings(record).items()
    }
    if parent := record.get("lineage"):
        part = f"checkpoints/step-{parent['step']}"
        paths["train.init.run"] = StoredPath(parent.get("path", ""), parent["id"], part, False)
    return {setting: path for setting, path in paths.items() if path}


def home_of(folder: NodeFolder, record: Record) -> Store:
    """Return the top-level store of a node, which holds both runs and artifacts."""
    return NodeFolder(folder.store.location).store if is_artifact(record) else folder.store


def ancestry(folders: Iterable[NodeFolder]) -> list[tuple[NodeFolder, Record]]:
    """Return these nodes and their ancestors, each after its inputs. Lost nodes are left out."""
    nodes: dict[str, tuple[NodeFolder, Record]] = {}
    seen: set[str] = set()

    def add(folder: NodeFolder) -> None:
        if folder.location.name in seen or not (record := folder.status().record):
            return
        seen.add(folder.location.name)
        for path in stored_inputs(record).values():
            add(path.found_from(home_of(folder, record)))
        nodes[folder.location.name] = folder, record

    for folder in folders:
        add(folder)
    return list(nodes.values())

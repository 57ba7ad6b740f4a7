"""Rebuilding a run's environment and inputs from its record and its store's objects."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from pinfold.data.sources.inputs import restore, restore_source
from pinfold.nodes.registry import class_of_stored
from pinfold.project.ids.differences import flatten
from pinfold.project.lab.building import WheelBuilder
from pinfold.project.lab.wheels import Wheel
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.cache import PackageCache
from pinfold.project.packages.installing import locked_environment
from pinfold.project.project import LOCK, MANIFEST
from pinfold.spec.declarations import key_of, split_key
from pinfold.spec.field_types import Use
from pinfold.spec.paths import has_revision
from pinfold.spec.sources import Source
from pinfold.spec.walking import paths_in, sections_in
from pinfold.store.needs import home_of, stored_inputs
from pinfold.store.objects import fetch_files, read_object
from pinfold.store.records import Attempt, Record, SettingsJson
from pinfold.store.runs import NodeFolder, Store, is_artifact

# Only public names: the harness that runs this is the record's, however old.
_LAUNCH = """\
import json
from pathlib import Path

from pinfold import {kind}, launch

spec = json.loads(Path(__file__).with_name("node.json").read_bytes())
launch(lambda scale: [{kind}.from_dict(spec)])
"""
_MANIFEST = '[project]\nname = "rerun"\noptional-dependencies = { gpu = [], tpu = [] }\n'


def rebuild_environment(
    node: NodeFolder, record: Record, extra: str, packages: str | None = None
) -> Path:
    """Return a cached Python with exactly the record's harness and lock, installed by hash.

    `packages` names a store with a package cache, to use beside any in the run's own store.
    """
    store, home_store = node.store, home_of(node, record)
    lock = Lock.parse(
        read_object(store, _part(record, "experiment")[LOCK]).decode("utf-8-sig"), LOCK
    )
    ((name, sha256),) = _part(record, "harness").items()
    caches = [PackageCache.in_store(url) for url in (packages, str(home_store.location)) if url]
    wheels = [(Path(name).name, read_object(store, sha256))]
    builder = WheelBuilder(lock, caches, Path.cwd())
    for lab_sha256 in (record["closure"].get("lab") or {}).values():
        wheel = builder.for_this_machine(Wheel.read(read_object(store, lab_sha256)))
        wheels.append((wheel.name, wheel.zipped))
    return locked_environment(lock, wheels, extra, caches, Path.cwd())


def rebuild_experiment(
    node: NodeFolder, record: Record, folder: Path, remade: Mapping[str, NodeFolder]
) -> None:
    """Write an experiment whose only node is the record's, reading stored copies of its inputs.

    `remade` holds, by id, nodes that have just been made again, to read in place of the stored
    ones.
    """
    store, closure = node.store, record["closure"]
    fetch_files(store, _part(record, "experiment"), folder)
    (folder / MANIFEST).write_text(_MANIFEST)
    node_class = class_of_stored(record)
    (folder / "launch.py").write_text(
        _LAUNCH.format(kind=record.get("node_class", node_class.__name__))
    )
    spec = json.loads(json.dumps(record["spec"]))
    settings, remade_settings = paths_in(node_class, spec), set()
    for name, stored in stored_inputs(record).items():
        origin = stored.found_from(home_of(node, record))
        if stored.id in remade and (remade[stored.id].location / stored.part).exists():
            origin = remade[stored.id]
            remade_settings.add(name)
        setting = settings[name]
        path = origin.location if setting.use is Use.RUN else origin.location / stored.part
        setting.holder[setting.key] = str(path)
    for name, setting in settings.items():
        key = key_of(name)
        if split_key(node_class, key)[0] and closure.get(key) is not None:
            setting.holder[setting.key] = str(restore(store, _part(record, key), folder / key))
    if is_artifact(record):
        _restore_sources(store, record, spec, folder, remade_settings)
    else:
        _restore_data(store, record, spec, folder, remade_settings)
        spec["execution"] = _execution(spec, record["attempts"])
        spec["checkpoints"] |= {"every": None, "minutes": None}
    (folder / "node.json").write_text(json.dumps(spec))


def _sources_in(record: Record, spec: SettingsJson) -> dict[str, SettingsJson]:
    sections = sections_in(class_of_stored(record), spec)
    return {prefix[:-1]: values for prefix, cls, values in sections if cls is Source}


def _restore_sources(
    store: Store, record: Record, spec: SettingsJson, folder: Path, remade_settings: Collection[str]
) -> None:
    """Point an artifact's sources at their stored copies, or have their digests checked."""
    for name, source in _sources_in(record, spec).items():
        if record["closure"].get(name) is not None:
            source["path"] = str(restore_source(store, _part(record, name), folder / name))
            source["all_files"] = True
        elif f"{name}.path" not in remade_settings:
            source["sha256"] = record["inputs"][name]


def _restore_data(
    store: Store, record: Record, spec: SettingsJson, folder: Path, remade_settings: Collection[str]
) -> None:
    """Point a run's sources and tokenizer at their stored copies."""
    closure, data = record["closure"], spec["data"]
    for name, source in _sources_in(record, spec).items():
        split = name.removeprefix("data.")
        if f"data.{split}.path" in remade_settings:
            continue
        if closure.get(split):
            fetch_files(store, _part(record, split), folder / split)
            source["path"] = split
            if "all_files" in source:  # The copies have other names.
                source["all_files"] = True
        else:
            # Too large to have been copied: what lies at its path must still be the same.
            source["sha256"] = record["inputs"][split]
    is_stored = data["tokenizer"] and not has_revision(data["tokenizer"])
    if is_stored and "data.tokenizer" not in remade_settings:
        fetch_files(store, _part(record, "tokenizer"), folder / "tokenizer")
        data["tokenizer"] = "tokenizer"


def _part(record: Record, name: str) -> dict[str, str]:
    if (files := record["closure"].get(name)) is None:
        raise KeyError(name)
    return files


def _execution(spec: SettingsJson, attempts: list[Attempt]) -> SettingsJson:
    """Return the last attempt's execution settings, without its devices, trackers and profiler."""
    last = attempts[-1].get("execution", {}) if attempts else {}
    execution: SettingsJson = spec["execution"] | last | {"trackers": [], "profiler": None}
    has_dropout = any(path.endswith("lora.dropout") and value for path, value in flatten(spec))
    is_torch = spec.get("torch") or spec.get("engine") == "torch"
    if is_torch or spec.get("jax") or has_dropout:
        ran = [attempt for attempt in attempts if "microbatch" in attempt][-1]
        # The run's random draws depend on the microbatch size.
        execution |= {"microbatch": ran["microbatch"], "capture_step": None}
        # Any machine can start as many CPU processes, but it may not have as many GPUs.
        if is_torch and ran["hardware"]["platform"] == "cpu" and execution["devices"]:
            return execution
        execution["devices"] = None
    return {name: value for name, value in execution.items() if name != "mesh"}

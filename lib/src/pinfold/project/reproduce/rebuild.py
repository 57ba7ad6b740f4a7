"""Rebuilding a run's environment and inputs from its record and its store's objects."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from pinfold.data.sources.inputs import restore, restore_source
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.cache import PackageCache
from pinfold.project.packages.installing import locked_environment
from pinfold.project.project import LOCK, MANIFEST
from pinfold.spec.artifact_kinds import artifact_class
from pinfold.spec.declarations import key_of, split_key
from pinfold.spec.paths import has_revision
from pinfold.spec.sources import by_split, sources_in
from pinfold.store.documents import Document
from pinfold.store.objects import fetch_files, read_object
from pinfold.store.outputs import home_of, path_settings, stored_inputs
from pinfold.store.records import Attempt, Record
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
    """A Python with exactly the record's lock, by hash, and its harness. Kept in the cache.

    `packages` names a store with a package cache, beside any in the run's own.
    """
    store, home = node.store, home_of(node, record)
    lock = Lock.parse(
        read_object(store, _part(record, "experiment")[LOCK]).decode("utf-8-sig"), LOCK
    )
    ((name, sha256),) = _part(record, "harness").items()
    caches = [PackageCache.in_store(url) for url in (packages, str(home.location)) if url]
    wheel = (Path(name).name, read_object(store, sha256))
    return locked_environment(lock, wheel, extra, caches, Path.cwd())


def rebuild_experiment(
    node: NodeFolder, record: Record, folder: Path, remade: Mapping[str, NodeFolder]
) -> None:
    """An experiment whose one node is the record's, on the stored copies of its inputs.

    `remade` holds, by id, nodes that have just been made again, to read in place of the stored.
    """
    store, closure = node.store, record["closure"]
    fetch_files(store, _part(record, "experiment"), folder)
    (folder / MANIFEST).write_text(_MANIFEST)
    (folder / "launch.py").write_text(
        _LAUNCH.format(
            kind=artifact_class(record["spec"]).__name__ if is_artifact(record) else "Run"
        )
    )
    spec = json.loads(json.dumps(record["spec"]))
    places, is_anew = path_settings(spec), set()
    for setting, one in stored_inputs(record).items():
        there = one.found_from(home_of(node, record))
        if one.id in remade and (remade[one.id].location / one.part).exists():
            there = remade[one.id]
            is_anew.add(setting)
        if setting in places:
            places[setting][0][places[setting][1]] = str(there.location / one.part)
        else:
            spec["train"]["init"]["run"] = str(there.location)
    for setting, (section, key) in places.items():
        name = key_of(setting)
        if split_key(name)[0] and closure.get(name) is not None:
            section[key] = str(restore(store, _part(record, name), folder / name))
    for name, source in sources_in(spec).items():
        if closure.get(name) is not None:
            source["path"] = str(restore_source(store, _part(record, name), folder / name))
            source["all_files"] = True
        elif f"{name}.path" not in is_anew:
            source["sha256"] = record["inputs"][name]
    if not is_artifact(record):
        _restore_data(store, record, spec["data"], folder, is_anew)
        spec["execution"] = _execution(spec, record["attempts"])
        spec["checkpoints"] |= {"every": None, "minutes": None}
    (folder / "node.json").write_text(json.dumps(spec))


def _restore_data(
    store: Store, record: Record, data: Document, folder: Path, is_anew: Collection[str]
) -> None:
    closure = record["closure"]
    for split, source in by_split(data).items():
        if f"data.{split}.path" in is_anew:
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
    if is_stored and "data.tokenizer" not in is_anew:
        fetch_files(store, _part(record, "tokenizer"), folder / "tokenizer")
        data["tokenizer"] = "tokenizer"


def _part(record: Record, name: str) -> dict[str, str]:
    if (files := record["closure"].get(name)) is None:
        raise KeyError(name)
    return files


def _execution(spec: Document, attempts: list[Attempt]) -> Document:
    """The last attempt's, but for what belonged to its devices or only watched the run."""
    last = attempts[-1].get("execution", {}) if attempts else {}
    execution: Document = spec["execution"] | last | {"trackers": [], "profiler": None}
    adapters = [(section or {}).get("lora") for section in (spec, spec.get("sft"), spec.get("dpo"))]
    is_torch = spec.get("torch") or spec.get("engine") == "torch"
    if is_torch or spec.get("jax") or any(one and one.get("dropout") for one in adapters):
        ran = [one for one in attempts if "microbatch" in one][-1]
        # Its random draws go by the microbatch.
        execution |= {"microbatch": ran["microbatch"], "capture_step": None}
        # Processes are to be had anywhere, and GPUs are not.
        if is_torch and ran["hardware"]["platform"] == "cpu" and execution["devices"]:
            return execution
        execution["devices"] = None
    return {name: value for name, value in execution.items() if name != "mesh"}

"""Rebuilding a run's environment and inputs from its record and its store's objects."""

import json
from pathlib import Path

from pinfold.pins.closure import fetch_files, read_object
from pinfold.pins.lock import Lock
from pinfold.pins.packages.cache import PackageCache
from pinfold.pins.packages.installing import locked_environment
from pinfold.pins.project import LOCK, MANIFEST
from pinfold.spec.data import by_split, has_revision
from pinfold.store.documents import Document
from pinfold.store.runs import Store

# Only public names: the harness that runs this is the record's, however old.
_LAUNCH = """\
import json
from pathlib import Path

from pinfold import Run, launch

launch(lambda scale: [Run.from_dict(json.loads(Path(__file__).with_name("run.json").read_bytes()))])
"""
_MANIFEST = '[project]\nname = "rerun"\noptional-dependencies = { gpu = [], tpu = [] }\n'


def rebuild_environment(
    store: Store, record: Document, extra: str, packages: str | None = None
) -> Path:
    """A Python with exactly the record's lock, by hash, and its harness. Kept in the cache.

    `packages` names a store with a package cache, beside any in the run's own.
    """
    closure = record["closure"]
    lock = Lock.parse(read_object(store, closure["experiment"][LOCK]).decode("utf-8-sig"), LOCK)
    ((name, sha256),) = closure["harness"].items()
    caches = [PackageCache.in_store(url) for url in (packages, str(store.location)) if url]
    wheel = (Path(name).name, read_object(store, sha256))
    return locked_environment(lock, wheel, extra, caches, Path.cwd())


def rebuild_experiment(store: Store, record: Document, folder: Path) -> None:
    """An experiment whose one run is the record's, on the stored copies of its inputs."""
    closure = record["closure"]
    fetch_files(store, closure["experiment"], folder)
    (folder / MANIFEST).write_text(_MANIFEST)
    (folder / "launch.py").write_text(_LAUNCH)
    spec = json.loads(json.dumps(record["spec"]))
    data = spec["data"]
    for split, source in by_split(data).items():
        if closure.get(split):
            fetch_files(store, closure[split], folder / split)
            source["path"] = split
            if "all_files" in source:  # The copies have other names.
                source["all_files"] = True
        else:
            # Too large to have been copied: what lies at its path must still be the same.
            source["sha256"] = record["inputs"][split]
    if data["tokenizer"] and not has_revision(data["tokenizer"]):
        fetch_files(store, closure["tokenizer"], folder / "tokenizer")
        data["tokenizer"] = "tokenizer"
    if (lineage := record.get("lineage")) and store.run(lineage["id"]).location.exists():
        spec["train"]["init"]["run"] = str(store.run(lineage["id"]).location)
    spec["execution"] = _execution(spec, record["attempts"])
    spec["checkpoints"] |= {"every": None, "minutes": None}
    (folder / "run.json").write_text(json.dumps(spec))


def _execution(spec: Document, attempts: list[Document]) -> Document:
    """The last attempt's, but for what belonged to its devices or only watched the run."""
    last = attempts[-1].get("execution", {}) if attempts else {}
    execution: Document = spec["execution"] | last | {"trackers": [], "profiler": None}
    if spec.get("torch"):
        ran = [one for one in attempts if "microbatch" in one][-1]
        # Its random draws go by the microbatch.
        execution |= {"microbatch": ran["microbatch"], "capture_step": None}
        # Processes are to be had anywhere, and GPUs are not.
        if ran["hardware"]["platform"] == "cpu" and execution["devices"]:
            return execution
        execution["devices"] = None
    return {name: value for name, value in execution.items() if name != "mesh"}

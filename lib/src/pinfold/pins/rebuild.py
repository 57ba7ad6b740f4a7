"""Rebuilding a run's environment and inputs from its record and its store's objects."""

import dataclasses
import json
import logging
import sys
from pathlib import Path

from pinfold.pins.closure import fetch_files, read_object
from pinfold.pins.lock import Lock
from pinfold.pins.project import LOCK, MANIFEST
from pinfold.pins.tools import uv_or_fail
from pinfold.spec.data import by_split, has_revision
from pinfold.store.cache import cache_folder, note_use
from pinfold.store.documents import Document, digest
from pinfold.store.location import Location
from pinfold.store.runs import Store

# Only public names: the harness that runs this is the record's, however old.
_LAUNCH = """\
import json
from pathlib import Path

from pinfold import Run, launch

launch(lambda scale: [Run.from_dict(json.loads(Path(__file__).with_name("run.json").read_bytes()))])
"""
_MANIFEST = '[project]\nname = "rerun"\noptional-dependencies = { gpu = [], tpu = [] }\n'
_log = logging.getLogger(__name__)


def rebuild_environment(store: Store, record: Document, extra: str) -> Path:
    """A Python with exactly the record's lock, by hash, and its harness. Kept in the cache."""
    import filelock

    closure = record["closure"]
    lock_hash = closure["experiment"][LOCK]
    key = digest([lock_hash, closure["harness"], extra, sys.base_prefix])[:32]
    folder = cache_folder("environments") / key
    python, ready = folder / "env/bin/python", folder / "ready"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not (ready.exists() and python.exists()):
            _log.info("Rebuilding the environment of %s", record["name"])
            Location.parse(folder).remove()
            (wheel,) = fetch_files(store, closure["harness"], folder)
            lock = Lock.parse(read_object(store, lock_hash).decode("utf-8-sig"), LOCK)
            needed = [dataclasses.replace(p, marker="") for p in lock.packages if p.applies(extra)]
            (folder / LOCK).write_text(str(Lock(tuple(needed))))
            uv_or_fail(folder, "make an environment", "venv", "--python", sys.executable, "env")
            install = ["pip", "install", "--python", str(python), "--no-deps"]
            hashes = [] if any(package.from_url for package in needed) else ["--require-hashes"]
            uv_or_fail(folder, "install the run's lock", *install, *hashes, "-r", LOCK)
            uv_or_fail(folder, "install the run's harness", *install, wheel.name)
            ready.touch()
    note_use(folder)
    return python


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

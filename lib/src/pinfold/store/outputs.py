"""What stored nodes have made: naming a path by its node, and checking an artifact's files."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from pinfold.spec.paths import why_missing
from pinfold.store.cache import remembered
from pinfold.store.damage import Fault, faults_of
from pinfold.store.documents import UnreadableError, damaged, encode
from pinfold.store.location import Location, Stat
from pinfold.store.records import Need, OutputFile, Outputs, Record
from pinfold.store.runs import ARTIFACTS, NodeFolder, Store

_IN_AN_ARTIFACT = re.compile(rf"(.*/{ARTIFACTS}/([0-9a-f]{{16}}))/(out(?:/.*)?)")
_IN_A_RUN = re.compile(r"(.*/([0-9a-f]{16}))/((?:hf|hf-step-\d+|checkpoints/step-\d+)(?:/.*)?)")
_IN_A_MONOREPO = re.compile(r"(/.*)(/experiments/[^/]+/runs/.*)")
_LITTER = {".DS_Store", ".ipynb_checkpoints", "__pycache__"}
_FILES = "files.json"
_MOST_FILES_IN_A_RECORD = 100
STRAY = "its function did not write it"


@dataclass(frozen=True)
class StoredPath:
    """A path within what a node has made."""

    folder: str
    id: str
    part: str
    is_artifact: bool

    @classmethod
    def parse(cls, path: str) -> "StoredPath | None":
        for pattern in (_IN_AN_ARTIFACT, _IN_A_RUN):
            if not why_missing(path) and (match := pattern.fullmatch(path.rstrip("/"))):
                return cls(match[1], match[2], match[3], pattern is _IN_AN_ARTIFACT)
        return None

    def found_from(self, store: Store) -> NodeFolder:
        """Return the node's folder, preferring this store's copy: the store may have moved."""
        here = (store.artifacts if self.is_artifact else store).run(self.id)
        if here.location.exists() or not self.folder:
            return here
        # Another experiment's store moves with the monorepo.
        ours, theirs = (
            _IN_A_MONOREPO.fullmatch(f"{path}/") for path in (store.location, self.folder)
        )
        if ours and theirs and (moved := NodeFolder.open(ours[1] + theirs[2])).location.exists():
            return moved
        return NodeFolder.open(self.folder)

    def describe(self) -> Need:
        return {"id": self.id, "kind": "artifact" if self.is_artifact else "run", "part": self.part}


def relocated(path: str, store: Store) -> str:
    stored = StoredPath.parse(path)
    return str(stored.found_from(store).location / stored.part) if stored else path


def sha256_of(file: Location) -> str:
    with file.open() as stream:
        return hashlib.file_digest(cast(Any, stream), "sha256").hexdigest()


def listed_output(folder: NodeFolder, hashes: Mapping[str, str]) -> Outputs:
    """Return the record's fields that list a finished output. A long list goes to `files.json`."""
    listing = folder.output.listing()
    files = {
        name: OutputFile(size=listing[name][0], sha256=sha256, version=listing[name][1])
        for name, sha256 in hashes.items()
    }
    if len(files) <= _MOST_FILES_IN_A_RECORD:
        return {"files": files, "files_sha256": None}
    content = encode({"files": files})
    (folder.location / _FILES).write(content)
    return {"files": {}, "files_sha256": hashlib.sha256(content).hexdigest()}


def output_files(folder: NodeFolder, record: Record) -> dict[str, OutputFile]:
    if not (expected := record.get("files_sha256")):
        return record["files"]
    file = folder.location / _FILES
    content = file.read() if file.exists() else b""
    if hashlib.sha256(content).hexdigest() != expected:
        raise damaged(file, "its content is not what was written")
    return dict(json.loads(content)["files"])


def vouched_hashes(path: str, stats: Mapping[str, Stat]) -> dict[str, str]:
    """Return the recorded hashes, by full path, of an artifact's files that are untouched."""
    stored = StoredPath.parse(path)
    if not (stored and stored.is_artifact):
        return {}
    folder = NodeFolder.open(stored.folder)
    files = output_files(folder, record) if (record := folder.read_record()) else {}
    entries = {f"{folder.output.path}/{name}": entry for name, entry in files.items()}
    return {
        file: entry["sha256"]
        for file, entry in entries.items()
        if entry.get("version") and stats.get(file) == (entry["size"], entry["version"])
    }


def output_faults(folder: NodeFolder, record: Record, thorough: bool = False) -> list[Fault]:
    """Return the faults in an artifact's files. Untouched files are read only if `thorough`."""
    try:
        output, files = folder.output, output_files(folder, record)
    except UnreadableError as error:
        return [Fault(error.path, error.why)]
    listing = {n: stat for n, stat in output.listing().items() if not is_litter(n)}

    def fault(name: str) -> str | None:
        if name not in files:
            return STRAY
        if name not in listing:
            return "it is missing"
        (size, version), entry = listing[name], files[name]
        if size != entry["size"]:
            return f"it has {size:,} bytes, and was written with {entry['size']:,}"
        if version and version == entry.get("version") and not thorough:
            return None
        file = output / name
        if thorough or not version:
            actual = sha256_of(file)
        else:
            actual = remembered([str(file), size, version], lambda: sha256_of(file))
        return None if actual == entry["sha256"] else "its content is not what was written"

    faults = {name: fault(name) for name in sorted({*files, *listing})}
    return faults_of(output, {name: why for name, why in faults.items() if why})


def is_built(folder: NodeFolder, record: Record | None) -> bool:
    return bool(record and record["state"] == "done" and not output_faults(folder, record))


def is_freed(folder: NodeFolder) -> bool:
    """Return whether `pinfold gc` has deleted an artifact's output, which a launch makes anew."""
    return folder.freed_mark.exists() and not folder.output.names()


def is_litter(path: str) -> bool:
    """Return whether a path is one that macOS, Jupyter or Python leaves in a folder it reads."""
    return not _LITTER.isdisjoint(path.split("/"))

"""Reading every file of a store that has a hash, and saying which are not as they were written."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from pinfold.data.shards import blocks
from pinfold.data.sources.manifest import Manifest
from pinfold.spec.errors import describe_error
from pinfold.store import damage
from pinfold.store.checksums import faults_in
from pinfold.store.damage import Fault, faults_of
from pinfold.store.documents import NewerFormatError, UnreadableError, read_sealed
from pinfold.store.location import READING_THREADS, Location
from pinfold.store.metrics import curve_fault, describe_gaps, read_metrics
from pinfold.store.outputs import is_freed, output_faults, output_files
from pinfold.store.records import Record
from pinfold.store.runs import NodeFolder, Store, is_artifact

_SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass
class Inspection:
    checked: int = 0
    """The number of files that were checked against a hash."""
    faults: list[Fault] = field(default_factory=list)
    unhashed: list[str] = field(default_factory=list)
    """The paths that were written without hashes, such as by an early harness."""

    def store(self, store: Store, run_ids: Sequence[str] | None = None) -> None:
        """Check a whole store or, with `run_ids`, only those runs and the objects they name."""
        named = [
            name for run_id in run_ids or store.run_ids() for name in self._run(store.run(run_id))
        ]
        if run_ids is None:
            named += filter(_SHA256.fullmatch, (store.location / "objects").names())
            wheels = (path for path in store.packages.paths() if "/." not in path)
            self._hashed(store.packages, {p: p[:64] for p in wheels if _SHA256.match(p)})
            self._shared_cache(store.shared_cache)
            if store.artifacts.location.names():
                self.store(store.artifacts)
        self._hashed(store.location / "objects", {name: name for name in sorted(set(named))})

    def corpus(self, folder: Location, manifest: Manifest) -> None:
        hashes = {name: entry["sha256"] for name, entry in manifest.files.items()}
        self._hashed(folder, {name: sha256 for name, sha256 in hashes.items() if sha256})
        if not manifest.complete:
            self.faults.append(Fault(str(folder), "it is only partly staged"))

    def _run(self, folder: NodeFolder) -> list[str]:
        """Check a node's files, and return the hashes of the objects that its record names."""
        record: Record | None = None
        with self._reading(folder.location / "record.json"):
            record = folder.read_record()
            if record is None and folder.checkpoints.steps():
                self.faults.append(Fault(str(folder.location / "record.json"), "it is missing"))
        for step in folder.checkpoints.steps():
            with self._reading(folder.checkpoints.at(step)):
                self._checkpoint(folder, step)
        if record is None:
            return []
        is_sealed = "sha256" in record
        self._count(
            folder.location / "record.json", is_sealed, damage.record_faults(folder, record)
        )
        if not is_artifact(record):
            with self._reading(folder.metrics):
                self._curve(folder, record)
        elif record["state"] == "done" and not is_freed(folder):
            self.checked += len(output_files(folder, record))
            self.faults += output_faults(folder, record, thorough=True)
        for name, export in record.get("exports", {}).items():
            faults = damage.export_faults(folder, record, name, "all")
            self._count(folder.location / name, len(export.get("files", ())), faults)
        return [
            str(sha256) for part in record["closure"].values() for sha256 in (part or {}).values()
        ]

    def _checkpoint(self, folder: NodeFolder, step: int) -> None:
        checkpoints = folder.checkpoints
        checkpoints.weights_sha256(step)  # Raises if the marker is damaged.
        checksums = checkpoints.checksums(step)
        faults = faults_of(checkpoints.at(step), faults_in(checkpoints.at(step), checksums))
        # A live run may have pruned it meanwhile.
        if not faults or step in checkpoints.steps():
            self._count(checkpoints.at(step), len(checksums), faults)

    def _curve(self, folder: NodeFolder, record: Record) -> None:
        mark, faults = record.get("curve"), damage.curve_faults(folder, record)
        if not mark and (steps := folder.checkpoints.steps()):
            with contextlib.suppress(UnreadableError):  # That fault is reported already.
                mark = folder.checkpoints.curve_mark(steps[-1])
            if why := mark and curve_fault(folder.metrics, mark):
                faults = [Fault(str(folder.metrics), why)]
        if mark and mark.get("gaps"):
            faults.append(Fault(str(folder.metrics), describe_gaps(mark["gaps"])))
        if not mark:
            sum(1 for _ in read_metrics(folder.metrics))  # Raises at a line that is no step's.
        self._count(folder.metrics, bool(mark), faults)

    def _shared_cache(self, cache: Location) -> None:
        paths = set(cache.paths())
        for path in sorted(paths):
            folder, _, name = path.rpartition("/")
            if name != blocks.SUMMARY:
                continue
            with self._reading(cache / path):
                summary = read_sealed(cache / path, ["sizes"]) or {}
                names = list(summary["sizes"]) if "sha256" in summary else []
                reasons = {
                    name: "its content is not what was written"
                    for name in names
                    if not blocks.is_whole(cache / folder / name)
                }
                self._count(cache / folder, len(names), faults_of(cache / folder, reasons))

    def _hashed(self, folder: Location, hashes: Mapping[str, str]) -> None:
        with ThreadPoolExecutor(READING_THREADS) as pool:
            per_file = pool.map(damage.hash_faults, (folder / n for n in hashes), hashes.values())
            self.faults += (fault for faults in per_file for fault in faults)
        self.checked += len(hashes)

    def _count(self, what: Location, files: int, faults: list[Fault]) -> None:
        self.checked += files
        self.faults += faults
        self.unhashed += [str(what)] if not files else []

    @contextlib.contextmanager
    def _reading(self, what: Location) -> Iterator[None]:
        """Record a read error as a fault, so that the remaining files are still checked."""
        try:
            yield
        except NewerFormatError:
            raise
        except UnreadableError as error:
            self.faults.append(Fault(error.path or str(what), error.why))
        except FileNotFoundError as error:
            self.faults.append(Fault(str(what), f"a file is missing ({describe_error(error)})"))

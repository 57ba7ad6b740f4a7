"""What can be deleted without losing a result, and deleting it."""

import contextlib
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from pinfold.store.cache import cache_folder
from pinfold.store.claims import Claim
from pinfold.store.documents import digest, write_document
from pinfold.store.leases import is_leased, remove_unless_leased
from pinfold.store.location import Location
from pinfold.store.needs import stored_inputs
from pinfold.store.runs import FINAL_STATES, PARTIAL_OUTPUT, NodeFolder, Status, Store
from pinfold.store.superseded import current_ids, superseded

_CACHES = (
    "curves",
    "tokens",
    "corpora",
    "packings",
    "overlaps",
    "questions",
    "references",
    "models",
    "tokenizers",
    "environments",
    "wheels",
    "harnesses",
    "checkouts",
    "hashes",
    "scratch",
    "programs",
    "channels",
    "lab",
    "pins",
)
_EARLIER_WORKER = "pinfold.train"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Garbage:
    kind: str
    location: Location
    bytes: int
    run: NodeFolder | None = None

    def delete(self) -> bool:
        """Delete this and return True, unless it has come into use since it was listed."""
        if self.kind == "cache" and (path := self.location.local):
            if moved := remove_unless_leased(path):
                Location.parse(moved).remove()
            return bool(moved)
        if self.run is None:
            self.location.remove()
            return True
        claim = Claim.acquire(self.run.claims)
        if claim is None:
            return False
        try:
            if self.run.published_marks.names():
                return False
            if self.kind == "artifact":
                write_document(self.run.freed_mark, {"at": time.time()})
                self.location.remove()
                return True
            step = int(self.location.name.removeprefix("step-"))
            shelf = self.run.checkpoints
            if step not in shelf.steps()[:-1] or shelf.is_protected(step):
                return False
            shelf.delete(step)
            return True
        finally:
            claim.release()


def mark_published(folder: NodeFolder, name: str) -> None:
    """Keep `gc` from a node, also where it runs in a copy of the repository that lacks the name."""
    write_document(folder.published_marks / f"{digest(name)[:16]}.json", {"name": name})


def find_garbage(
    stores: Sequence[Store], unused_days: float, published: Collection[str] = ()
) -> Iterator[Garbage]:
    """Yield what can be deleted. `published` has the ids that the repository publishes or locks."""
    parts = [part for store in stores for part in (store, store.artifacts)]
    runs = {part: [(f, f.status()) for f in map(part.run, part.run_ids())] for part in parts}
    records = [status.record for nodes in runs.values() for _, status in nodes if status.record]
    inputs = (path for record in records for path in stored_inputs(record).values())
    parents = {(path.id, "/".join(path.part.split("/")[:2])) for path in inputs}
    marked = (f for nodes in runs.values() for f, _ in nodes if f.published_marks.names())
    published = {*published, *(folder.location.name for folder in marked)}
    current = {node_id for store in stores for node_id in current_ids(store)}
    unneeded = superseded(records, published | current, unused_days)
    for store in stores:
        # A node that has no record yet may be about to read any artifact.
        if all(status.record for _, status in (*runs[store], *runs[store.artifacts])):
            folders = (f for f, _ in runs[store.artifacts] if f.location.name in unneeded)
            yield from (_garbage("artifact", f.output, f) for f in folders if f.output.names())
    for store, nodes in runs.items():
        for folder, status in nodes:
            if folder.location.name in published:
                continue
            if status.record and status.state in FINAL_STATES:
                yield from _old_checkpoints(folder, status, parents)
            elif status.record and status.state != "running":
                yield from _partial_outputs(folder)
        # A launcher stores the objects of runs that have no record yet, and an unreadable record
        # may name any of them.
        if all(status.record and status.state != "running" for _, status in nodes):
            yield from _loose_objects(store, [status for _, status in nodes], unused_days)
    in_use = {name for record in records for name in record.get("caches", [])}
    scored = {entry["key"] for record in records for entry in record.get("sets", {}).values()}
    for store in stores:
        has_finished = all(s.record and s.state in FINAL_STATES for _, s in runs[store])
        # An array's tasks make their shards before there is a record.
        is_idle = all(s.record and s.state != "running" for _, s in runs[store.artifacts])
        if has_finished and is_idle:
            yield from _shared_entries(store, unused_days, scored)
    if pid := _worker_without_leases():
        _log.warning("warning: process %d may use any of the cache, so all of it stays.", pid)
        return
    entries = [entry for kind in _CACHES for entry in cache_folder(kind).glob("*")]
    programs = [entry for kind in ("xla", "inductor") for entry in cache_folder(kind).glob("*/*")]
    for entry in sorted([*entries, *programs]):
        referenced = f"{entry.parent.name}/{entry.name}" in in_use
        if (
            entry.suffix != ".lock"
            and not referenced
            and _is_idle(Location.parse(entry), unused_days)
            and not is_leased(entry)
        ):
            yield _garbage("cache", Location.parse(entry))


def _worker_without_leases() -> int | None:
    """Return the pid of a worker that uses this cache but, being of an early pin, has no leases."""
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(psutil.Error):
            is_worker = _EARLIER_WORKER in (process.info["cmdline"] or ())
            if not is_worker or cache_folder("", process.environ()) != cache_folder(""):
                continue
            if not any(Path(file.path).parent.name == "leases" for file in process.open_files()):
                return int(process.pid)
    return None


def _old_checkpoints(
    folder: NodeFolder, status: Status, parents: set[tuple[str, str]]
) -> Iterator[Garbage]:
    """Yield a finished run's spare checkpoints, which excludes its latest and its milestones.

    An unfinished run must keep them all, since its latest may yet prove bad.
    """
    shelf = folder.checkpoints
    # A run that ended in trouble says so, and its earlier checkpoints are the good ones.
    if status.state == "done" and status.message:
        return
    attempts = status.record["attempts"] if status.record else []
    if any(attempt.get("checkpoints", {}).get("keep", 1) is None for attempt in attempts):
        return  # It was told to keep them all.
    milestones = status.record.get("milestones", []) if status.record else []
    for step in sorted(set(shelf.steps()[:-1]) - set(milestones)):
        is_read = (folder.location.name, f"checkpoints/{shelf.at(step).name}") in parents
        if not is_read and not shelf.is_protected(step):
            yield _garbage("checkpoint", shelf.at(step), folder)


def _partial_outputs(folder: NodeFolder) -> Iterator[Garbage]:
    """Yield what a function had written when it was killed. A new attempt takes another name."""
    for name in folder.location.names():
        if name.startswith(PARTIAL_OUTPUT):
            yield _garbage("partial output", folder.location / name)


def _loose_objects(store: Store, statuses: list[Status], unused_days: float) -> Iterator[Garbage]:
    closures = [status.record["closure"] for status in statuses if status.record]
    used = {
        sha for closure in closures for part in closure.values() for sha in (part or {}).values()
    }
    for name in sorted(set((store.location / "objects").names()) - used):
        if _is_idle(store.object(name), unused_days):
            yield _garbage("object", store.object(name))


def _shared_entries(store: Store, unused_days: float, scored: set[str]) -> Iterator[Garbage]:
    """Yield the entries of the store's cache that have not been written for `unused_days`.

    Shards and tokens only spare a later node its work. A set's scores stay for as long as an
    evaluation has that set.
    """
    for kind in store.shared_cache.names():
        for entry in (store.shared_cache / kind / n for n in (store.shared_cache / kind).names()):
            marks = (entry / path for path in entry.paths() if path.endswith(".json"))
            if entry.name not in scored and all(_is_idle(mark, unused_days) for mark in marks):
                yield _garbage("cache", entry)


def _is_idle(entry: Location, days: float) -> bool:
    try:
        return time.time() - entry.modified() >= days * 86_400
    except FileNotFoundError:  # It was half built, and has since been put in its place.
        return False


def _garbage(kind: str, location: Location, run: NodeFolder | None = None) -> Garbage:
    return Garbage(kind, location, location.size(), run)

"""Checking what a store holds against the hashes that were taken when it was written."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from pinfold.spec.errors import describe_error, warn_once
from pinfold.store.checksums import Depth, faults_in
from pinfold.store.documents import damaged
from pinfold.store.location import Location
from pinfold.store.metrics import curve_fault, latest_metrics
from pinfold.store.records import Record
from pinfold.store.runs import FINAL_STATES, NodeFolder

_SHORT_CURVE_BYTES = 2**18


@dataclass(frozen=True)
class Fault:
    path: str
    why: str

    def __str__(self) -> str:
        return f"{self.path} is damaged: {self.why}."


def faults_of(folder: Location, found: dict[str, str]) -> list[Fault]:
    return [Fault(str(folder / name), why) for name, why in found.items()]


def record_faults(folder: NodeFolder, record: Record) -> list[Fault]:
    why = "its content is not what was written"
    return faults_of(folder.location, {"record.json": why} if record.get("edited") else {})


def export_faults(
    folder: NodeFolder, record: Record, name: str, depth: Depth = "touched"
) -> list[Fault]:
    export = folder.location / name
    if checksums := record["exports"][name].get("files"):
        return faults_of(export, faults_in(export, checksums, depth))
    return faults_of(export, dict(_unhashed_export_faults(export)))


def curve_faults(folder: NodeFolder, record: Record, thorough: bool = True) -> list[Fault]:
    """Return the faults in a run's curve, as far as the end of its last attempt.

    Unless `thorough`, only the size of a long curve is checked.
    """
    if mark := record.get("curve"):
        why = curve_fault(folder.metrics, mark, thorough or mark["size"] <= _SHORT_CURVE_BYTES)
    elif record["state"] in FINAL_STATES and (last := record["final"].get("step")):
        ends = latest_metrics(folder.metrics).get("step") or 0
        why = f"it ends at step {ends}, and the run at step {last}" if ends < last else None
    else:
        why = None
    return [Fault(str(folder.metrics), why)] if why else []


def require_whole_curve(folder: NodeFolder, record: Record) -> None:
    """Raise if a run's curve is damaged.

    An edited record gets only a warning, since people mend its paths by hand.
    """
    for fault in record_faults(folder, record):
        warn_once(str(fault))
    if first := next(iter(curve_faults(folder, record)), None):
        raise damaged(first.path, first.why)


def hash_faults(file: Location, sha256: str) -> list[Fault]:
    try:
        with file.open() as stream:
            actual = hashlib.file_digest(cast(Any, stream), "sha256").hexdigest()
    except FileNotFoundError:
        return [Fault(str(file), "it is missing")]
    return [] if actual == sha256 else [Fault(str(file), "its content does not have its hash")]


def export_at(path: str) -> tuple[NodeFolder, Record, str] | None:
    """Return the run, its record and the export's name, if a model's folder is an export."""
    parent, _, name = str(Location.parse(path)).rpartition("/")
    if not re.fullmatch(r"hf(-step-\d+)?", name):
        return None
    folder = NodeFolder(Location.parse(parent))
    record = folder.status().record
    return (folder, record, name) if record and name in record["exports"] else None


def _unhashed_export_faults(export: Location) -> Iterator[tuple[str, str]]:
    """Yield the faults of an export for which an early harness took no checksums.

    A file of weights states its own length, so one that was cut short is still found.
    """
    listing = export.listing()
    weights = [name for name in listing if name.endswith(".safetensors")]
    for name in ("config.json", "tokenizer.json", *(["model.safetensors"] if not weights else [])):
        if name not in listing:
            yield name, "it is missing"
    for name in weights if export.local else ():
        from safetensors import SafetensorError, safe_open

        try:
            safe_open((export / name).path, "numpy")
        except SafetensorError as error:
            yield name, describe_error(error)

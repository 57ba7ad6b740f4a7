"""Holding what a store has against the hashes that were taken when it was written."""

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
    """As of its last attempt's end. Unless `thorough`, a long curve is only measured."""
    if mark := record.get("curve"):
        why = curve_fault(folder.metrics, mark, thorough or mark["size"] <= _SHORT_CURVE_BYTES)
    elif record["state"] in FINAL_STATES and (last := record["final"].get("step")):
        ends = latest_metrics(folder.metrics).get("step") or 0
        why = f"it ends at step {ends}, and the run at step {last}" if ends < last else None
    else:
        why = None
    return [Fault(str(folder.metrics), why)] if why else []


def require_whole_curve(folder: NodeFolder, record: Record) -> None:
    """A record that has been edited is only warned of, since people mend its paths by hand."""
    for fault in record_faults(folder, record):
        warn_once(str(fault))
    for fault in curve_faults(folder, record):
        raise damaged(fault.path, fault.why)


def hash_faults(file: Location, sha256: str) -> list[Fault]:
    try:
        with file.open() as stream:
            found = hashlib.file_digest(cast(Any, stream), "sha256").hexdigest()
    except FileNotFoundError:
        return [Fault(str(file), "it is missing")]
    return [] if found == sha256 else [Fault(str(file), "its content does not have its hash")]


def export_at(path: str) -> tuple[NodeFolder, Record, str] | None:
    """The run, its record and the export's name, if a model's folder is an export."""
    parent, _, name = str(Location.parse(path)).rpartition("/")
    if not re.fullmatch(r"hf(-step-\d+)?", name):
        return None
    folder = NodeFolder(Location.parse(parent))
    record = folder.status().record
    return (folder, record, name) if record and name in record["exports"] else None


def _unhashed_export_faults(export: Location) -> Iterator[tuple[str, str]]:
    """An early harness took no checksums, but a file of weights states its own length."""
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

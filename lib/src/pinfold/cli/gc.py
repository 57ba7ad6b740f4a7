"""List unreferenced caches and old checkpoints; free them with --delete.

It never touches a live run, an export, an artifact, a run's latest checkpoint, or a checkpoint
that another node reads.

examples:
  pinfold gc
  pinfold gc --store s3://bucket/runs --delete
"""

import argparse
from pathlib import Path

from pinfold.analysis.tables import short_path, table
from pinfold.cli.command import Result
from pinfold.project.project import discover
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import FieldType, NonNegative
from pinfold.store.garbage import find_garbage
from pinfold.store.runs import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--store", action="append", metavar="URL", help="default: every experiment's runs/")
    add("--days", type=float, default=7, help="spare caches used within this many days; default: 7")
    add("--delete", action="store_true", help="delete what is listed")


def run(options: argparse.Namespace) -> Result:
    days = FieldType.of(NonNegative).check(options.days, "--days")
    urls = options.store or [str(folder / "runs") for folder in discover(Path.cwd())[1]]
    stores = [Store.open(url) for url in urls]
    for store in stores:
        store.check_reachable()
        if options.store and not store.folders():
            raise InputError(f"{store.location} is not a store: it holds no run.")
    garbage = list(find_garbage(stores, days))
    if options.delete:
        garbage = [item for item in garbage if item.delete()]
    items = [{"kind": g.kind, "path": str(g.location), "bytes": g.bytes} for g in garbage]
    total = sum(item.bytes for item in garbage)
    groups: dict[tuple[str, str], list[int]] = {}
    for item in garbage:
        folder = short_path(str(item.location)).rpartition("/")[0]
        groups.setdefault((item.kind, folder), []).append(item.bytes)
    rows = [
        {"kind": kind, "count": str(len(sizes)), "MiB": f"{sum(sizes) / 2**20:,.1f}", "in": folder}
        for (kind, folder), sizes in groups.items()
    ]
    size = f"{total / 2**20:,.1f} MiB"
    closing = f"Freed {size}." if options.delete else f"Pass --delete to free {size}."
    text = f"{table(rows)}\n\n{closing}" if garbage else "Nothing to free."
    return Result(text, {"deleted": options.delete, "bytes": total, "items": items})

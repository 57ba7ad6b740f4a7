"""The verb `gc`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from pinfold.analysis.tables import short_path, table
from pinfold.project.project import discover, monorepo_root
from pinfold.project.published.catalog import locked_versions, published_files, read_publication
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import FieldType, NonNegative
from pinfold.store.garbage import find_garbage
from pinfold.store.runs import Store
from pinfold.workspace.result import Result


class GarbageItem(TypedDict):
    kind: str
    path: str
    bytes: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Collected(Result):
    deleted: bool
    bytes: int
    items: list[GarbageItem]


def gc(stores: Sequence[str] = (), *, days: float = 7, delete: bool = False) -> Collected:
    """List unreferenced caches, old checkpoints and replaced artifacts. `delete` frees them.

    The default stores are every experiment's own. Caches that were used within `days` are spared.
    """
    days = FieldType.of(NonNegative).check(days, "--days")
    urls = stores or [str(folder / "runs") for folder in discover(Path.cwd())[1]]
    opened = [Store.open(url) for url in urls]
    for store in opened:
        store.check_reachable()
        if stores and not store.folders():
            raise InputError(f"{store.location} is not a store: it holds no run.")
    garbage = list(find_garbage(opened, days, _published_ids()))
    if delete:
        garbage = [item for item in garbage if item.delete()]
    items = [GarbageItem(kind=g.kind, path=str(g.location), bytes=g.bytes) for g in garbage]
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
    closing = f"Freed {size}." if delete else f"Pass --delete to free {size}."
    text = f"{table(rows)}\n\n{closing}" if garbage else "Nothing to free."
    return Collected(deleted=delete, bytes=total, items=items, text=text)


def _published_ids() -> set[str]:
    if not (root := monorepo_root(Path.cwd())):
        return set()
    locked = (publication for _, publication in locked_versions(root))
    return {result["id"] for result in (*map(read_publication, published_files(root)), *locked)}

"""This machine's cache of tokens, file hashes and compiled programs. It is safe to delete."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from pinfold.store.documents import (
    UnreadableError,
    digest,
    read_sealed,
    sealed,
    write_document,
)
from pinfold.store.location import Location

ARCHIVED_CACHE = ".pinfold-cache"
"""The folder in which an archived experiment keeps what the cache would otherwise download."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder(kind: str, variables: Mapping[str, str] | None = None) -> Path:
    """Return a folder of the cache. `variables` gives another process's environment to go by."""
    variables = os.environ if variables is None else variables
    user_cache = Path(variables.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(variables.get("PINFOLD_CACHE") or user_cache / "pinfold")
    return Path(os.path.expanduser(root)).absolute() / kind


def remembered(key: object, compute: Callable[[], str]) -> str:
    """Return a slow hash, from the cache if there. The key must change when the content does."""
    memo = Location.parse(cache_folder("hashes") / digest(key))
    with contextlib.suppress(OSError, UnicodeDecodeError):
        if value := memo.read().decode():
            return value
    value = compute()
    with contextlib.suppress(OSError):
        memo.write(value.encode())
    return value


def remembered_document[D: Mapping[str, Any]](key: object, compute: Callable[[], D]) -> D:
    """Return a JSON document, from the cache if there. A damaged copy is computed again."""
    memo = Location.parse(cache_folder("hashes") / f"{digest(key)}.json")
    with contextlib.suppress(OSError, UnreadableError):
        if stored := read_sealed(memo, ["value", "sha256"]):
            return cast(D, stored["value"])
    value = compute()
    with contextlib.suppress(OSError):
        write_document(memo, sealed({"value": value}))
    return value


def remembered_bytes(
    key: object, compute: Callable[[], bytes], folder: Path | None = None
) -> bytes:
    """Return bytes that are slow to compute, from the cache's `hashes` or `folder` if there."""
    path = (folder or cache_folder("hashes")) / f"{digest(key)}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(content).digest() == checksum:
            note_use(path)
            return content
    content = compute()
    with contextlib.suppress(OSError):
        Location.parse(path).write(hashlib.sha256(content).digest() + content)
    return content


def remembered_table[T](
    key: str, wanted: Mapping[str, T], compute: Callable[[list[T]], list[str]]
) -> list[str]:
    """Return many hashes, cached in one file. `compute` gets only the items with new names."""
    memo = Location.parse(cache_folder("hashes") / f"{digest(['table', key])}.json")
    known: dict[str, str] = {}
    with contextlib.suppress(OSError, UnreadableError):
        known = (read_sealed(memo, ["value", "sha256"]) or {}).get("value", {})
    if new := [name for name in wanted if name not in known]:
        known |= zip(new, compute([wanted[name] for name in new]), strict=True)
        with contextlib.suppress(OSError):
            write_document(memo, sealed({"value": {name: known[name] for name in wanted}}))
    return [known[name] for name in wanted]


def adopt_archived_cache(experiment: Path) -> None:
    for entry in (experiment / ARCHIVED_CACHE).glob("*/*"):
        target = cache_folder(entry.parent.name) / entry.name
        if not target.exists():
            with Location.parse(target).building() as folder:
                shutil.copytree(entry, folder, dirs_exist_ok=True)


def note_use(entry: Path) -> None:
    """Update an entry's modification time, from which `pinfold gc` tells whether it is unused."""
    with contextlib.suppress(OSError):  # A cache that is shared read-only is still usable.
        os.utime(entry)

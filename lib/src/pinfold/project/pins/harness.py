"""The harness that is running: which one it is, and a wheel of it."""

import base64
import functools
import hashlib
import io
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from pinfold.store.cache import remembered_bytes
from pinfold.store.documents import digest
from pinfold.store.records import Harness

_PACKAGE = Path(__file__).parents[2]


@dataclass(frozen=True)
class Pin:
    rev: str
    tree: str
    """Git's hash of `lib/` at `rev`. It outlives the commit when history is rewritten."""


def stamp() -> Pin | None:
    """Return the pin that `shared/pin` built this harness from, if any."""
    file = _PACKAGE / "pin.json"
    return Pin(**json.loads(file.read_bytes())) if file.exists() else None


@functools.cache
def is_dirty() -> bool:
    """Return whether this harness is editable source rather than an installed wheel."""
    return not any(_PACKAGE.parent.glob("pinfold-*.dist-info"))


def describe() -> Harness:
    """Describe this harness for a record. Without a pin, its files' hash stands for the tree."""
    if pin := stamp():
        return {"rev": pin.rev, "tree": pin.tree, "dirty": False}
    return {"rev": None, "tree": _digest_of_files(), "dirty": is_dirty()}


@functools.cache
def _digest_of_files() -> str:
    return digest({name: _record_hash(content) for name, content in files_of().items()})[:40]


def edited_files() -> list[str]:
    """Return the installed files that differ from what the wheel held."""
    record = "".join(map(Path.read_text, _PACKAGE.parent.glob("pinfold-*.dist-info/RECORD")))
    recorded = dict(line.split(",")[:2] for line in record.splitlines())
    return [
        name for name, content in files_of().items() if recorded.get(name) != _record_hash(content)
    ]


@functools.cache
def wheel(site_packages: Path | None = None) -> tuple[str, bytes]:
    """Return the name and reproducible bytes of a wheel, made without git or a build back end.

    The wheel is of this harness, or of the harness that is installed in `site_packages`.
    """
    import importlib.metadata

    path = [str(site_packages)] if site_packages else sys.path
    distribution = next(iter(importlib.metadata.distributions(name="pinfold", path=path)))
    stem = f"pinfold-{distribution.version}"
    files = dict(files_of(site_packages / "pinfold" if site_packages else _PACKAGE))
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (distribution.read_text(name) or "").encode()
    record = [f"{name},{_record_hash(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{stem}.dist-info/RECORD"] = "".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()
    content = remembered_bytes(["wheel", record], lambda: _zipped(files))
    return f"{stem}-py3-none-any.whl", content


def _zipped(files: dict[str, bytes]) -> bytes:
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@functools.cache
def files_of(package: Path = _PACKAGE) -> dict[str, bytes]:
    """Return the content of each of the harness's files, by its path in a wheel."""
    files: dict[str, bytes] = {}
    for folder, folders, names in os.walk(package):
        folders[:] = (name for name in folders if name != "__pycache__")
        inside = package.name + folder.removeprefix(str(package))
        files |= {f"{inside}/{n}": Path(folder, n).read_bytes() for n in names if n[0] != "."}
    return dict(sorted(files.items()))


def _record_hash(content: bytes) -> str:
    encoded = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"sha256={encoded.decode().strip('=')}"

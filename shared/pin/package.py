"""A PEP 517 back end that builds one of the lab's packages as it was at an experiment's pin.

An experiment's `pins/NAME/` stands in for the package, and loads this file. Like backend.py, it
must stay free of dependencies, and able to build every tree that was ever pinned.
"""

import base64
import contextlib
import hashlib
import io
import json
import pkgutil
import re
import runpy
import shutil
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BACKEND = runpy.run_path(str(Path(__file__).with_name("backend.py")))
_LITTER = shutil.ignore_patterns("__pycache__", ".venv", "*.egg-info", "build", "dist", "uv.lock")
Settings = dict[str, str] | None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    with _pinned_source(config_settings) as builder:
        return list(getattr(builder, "get_requires_for_build_wheel", list)())


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    """Build the wheel, and add its pin to it. A compiled wheel also gets its source."""
    destination = Path(wheel_directory).resolve()
    with _pinned_source(config_settings) as builder:
        with tarfile.open(fileobj=(source := io.BytesIO()), mode="w") as archive:
            archive.add(".", filter=_without_times)
        name = str(builder.build_wheel(str(destination)))
    added = {"pinfold-pin.json": json.dumps(config_settings).encode()}
    if not name.endswith("-any.whl"):
        added["pinfold-source.tar"] = source.getvalue()
    _add_metadata(destination / name, added)
    return name


@contextlib.contextmanager
def _pinned_source(settings: Settings) -> Iterator[Any]:
    """Work in a copy of the pinned tree, and yield the back end that the tree names."""
    path, rev, tree = (str((settings or {}).get(key)) for key in ("path", "rev", "tree"))
    if not re.fullmatch("[0-9a-f]{40}", tree):
        raise SystemExit("The manifest has no pin of this package. Restore it with git.")
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, Path(path).name)
        if not _BACKEND["_extract"](tree, source):
            with contextlib.suppress(FileNotFoundError):
                shutil.copytree(_BACKEND["ROOT"] / path, source, ignore=_LITTER)
            if not source.is_dir() or _BACKEND["_tree_hash"](source).hex() != tree:
                raise SystemExit(
                    f"This experiment pins {path} at tree {tree} (commit {rev}), which is not in "
                    "this copy's git history. Get the history with `git fetch --unshallow`, or "
                    "use a full `git clone` instead of a download."
                )
        with contextlib.chdir(source):
            system = tomllib.loads(Path("pyproject.toml").read_text("utf-8-sig"))["build-system"]
            sys.path[:0] = [str(source / folder) for folder in system.get("backend-path", ())]
            yield pkgutil.resolve_name(system["build-backend"])


def _without_times(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="")


def _add_metadata(wheel: Path, added: dict[str, bytes]) -> None:
    with zipfile.ZipFile(wheel) as archive:
        members = {info: archive.read(info) for info in archive.infolist()}
    record = next(i for i in members if re.fullmatch(r"[^/]+\.dist-info/RECORD", i.filename))
    for name, content in added.items():
        path = record.filename.removesuffix("RECORD") + name
        sha256 = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        members[zipfile.ZipInfo(path)] = content
        members[record] = f"{path},sha256={sha256},{len(content)}\n".encode() + members[record]
    with zipfile.ZipFile(wheel, "w") as archive:
        for info, content in members.items():
            archive.writestr(info, content)

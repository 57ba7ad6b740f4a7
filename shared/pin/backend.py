"""A PEP 517 back end that builds `lib/` as it was at an experiment's pin.

This folder is the only live code on an old experiment's path: keep it small, free of dependencies,
and able to build every tree that was ever pinned. The tree names its own builder.
"""

import contextlib
import hashlib
import importlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LITTER = shutil.ignore_patterns("__pycache__", ".*", "dist", "uv.lock")
# With a copy from `pinfold packages pull`, building asks no index. By what a tree requires.
BUILDERS = {
    "flit_core==4.2.0": (
        "flit_core-4.2.0-py3-none-any.whl",
        "2bee22dc8ba89c2e35b4e1ad575e596aac945c85672dd8f3cad21b629036e044",
    ),
}
Settings = dict[str, str] | None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    with pinned_source(config_settings) as build_system:
        return [one for one in build_system["requires"] if not _pulled(one)]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    destination = str(Path(wheel_directory).resolve())
    with pinned_source(config_settings) as build_system:
        sys.path[:0] = filter(None, map(_pulled, build_system["requires"]))
        return str(importlib.import_module(build_system["build-backend"]).build_wheel(destination))


def _pulled(requirement: str) -> str | None:
    name, sha256 = BUILDERS.get(requirement, ("", ""))
    wheel = ROOT / "shared/wheels" / name
    is_locked = wheel.is_file() and hashlib.sha256(wheel.read_bytes()).hexdigest() == sha256
    return str(wheel) if is_locked else None


@contextlib.contextmanager
def pinned_source(settings: Settings) -> Iterator[dict[str, Any]]:
    """Work in a stamped copy of the pinned tree; yield its `[build-system]`."""
    pin = {key: str((settings or {}).get(key)) for key in ("rev", "tree")}
    if not all(re.fullmatch("[0-9a-f]{40}", value) for value in pin.values()):
        raise SystemExit(f"A pin needs `rev` and `tree` as 40 hex digits each, not {pin}.")
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "lib")
        if not _extract(pin["tree"], source) and (ROOT / "lib").is_dir():
            shutil.copytree(ROOT / "lib", source, ignore=LITTER)
        if not source.is_dir() or _tree_hash(source).hex() != pin["tree"]:
            raise SystemExit(
                f"This experiment pins lib/ at tree {pin['tree']} (commit {pin['rev']}), which is "
                "neither in this copy's git history nor its current lib/. Get the history with "
                "`git fetch --unshallow`, or use a full `git clone` instead of a download."
            )
        (source / "src/pinfold/pin.json").write_text(json.dumps(pin))
        with contextlib.chdir(source):
            yield tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["build-system"]


def _extract(tree: str, destination: Path) -> bool:
    git = ["git", "-C", str(ROOT), "-c", "core.autocrlf=false", "-c", "core.eol=lf"]
    try:
        archive = subprocess.run([*git, "archive", tree], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return False
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(destination, filter="data")
    return True


def _tree_hash(path: Path) -> bytes:
    """Git's hash of a file or folder. Modes are ignored, as ZIP tools and some disks lose them."""
    if path.is_file():
        kind, body = b"blob", path.read_bytes()
    else:
        children = [
            p for p in path.iterdir() if p.is_file() or any(map(Path.is_file, p.rglob("*")))
        ]
        children.sort(key=lambda p: (p.name + "/" * p.is_dir()).encode())
        kind, body = b"tree", b""
        for child in children:
            mode = b"40000" if child.is_dir() else b"100644"
            body += b"%s %s\0%s" % (mode, child.name.encode(), _tree_hash(child))
    return hashlib.sha1(b"%s %d\0%s" % (kind, len(body), body)).digest()

"""A file or folder that the experiment's own code reads: its digest, and a copy for a worker."""

import atexit
import contextlib
import functools
import json
import os
import posixpath
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pinfold.data.sources.files import DataFile, find_all, reading
from pinfold.guard import landlock
from pinfold.guard.policy import with_link_targets
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.node import Node
from pinfold.spec.paths import has_revision, is_url, why_missing
from pinfold.store.cache import remembered
from pinfold.store.documents import Document, digest
from pinfold.store.location import Location, local_stat
from pinfold.store.objects import MAX_STORED_DATA_BYTES, fetch_files
from pinfold.store.outputs import StoredPath, is_litter, sha256_of, vouched_hashes
from pinfold.store.runs import Store

_ADAPTER_CONFIG = "adapter_config.json"


class Input:
    """A file or folder that the experiment's code reads.

    File names count in its digest, since code can read them. Only the folder's own name does not.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._location = Location.parse(path)

    @functools.cached_property
    def files(self) -> dict[str, DataFile]:
        """The input's files, by their paths in the folder. A single file is under its name."""
        with reading(self.path):
            stats = find_all(self._location, hidden=True)
        root = self._location.path
        if not stats and not (self._location.exists() or self._is_whole_output):
            raise InputError(f"There is nothing at {self.path}. Check the path.")
        if not all(path == root or path.startswith(f"{root}/") for path in stats):
            raise InputError(f"{self.path} is a pattern. An input is one file or one folder.")
        start = posixpath.dirname(root) if root in stats else root
        return {
            posixpath.relpath(path, start): DataFile(self._location.sibling(path), "", *stats[path])
            for path in sorted(stats)
            if not is_litter(posixpath.relpath(path, start))
        }

    @functools.cached_property
    def is_file(self) -> bool:
        return any(file.location.path == self._location.path for file in self.files.values())

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def travels(self) -> bool:
        """Whether the store gets a copy. What a node has made is in a store already."""
        is_plain_local = self._location.local and not StoredPath.parse(self.path)
        return bool(is_plain_local) and self.size <= MAX_STORED_DATA_BYTES

    def digest(self) -> str:
        """Return the digest of the names and content. Files at a hub revision are not fetched."""
        if has_revision(self.path):
            return digest(self.path)
        hashes = {name: self._sha256(name, file) for name, file in self.files.items()}
        return digest(["file" if self.is_file else "folder", hashes])

    def copy_to(self, folder: Path, as_links: bool) -> Path:
        folder.mkdir(parents=True)
        for name, file in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if as_links:
                (folder / name).symlink_to(file.location.path)
                continue
            with reading(file):
                file.location.download(folder / name)
        return folder / next(iter(self.files)) if self.is_file else folder

    @property
    def _is_whole_output(self) -> bool:
        """Whether this is a node's whole output.

        A function may write nothing, and an object store then has no folder for its output.
        """
        return bool((stored := StoredPath.parse(self.path)) and stored.part == "out")

    @functools.cached_property
    def _vouched(self) -> dict[str, str]:
        stats = {file.location.path: (file.size, file.version) for file in self.files.values()}
        return vouched_hashes(self.path, stats)

    def _sha256(self, name: str, file: DataFile) -> str:
        if posixpath.basename(name) == _ADAPTER_CONFIG and (config := _by_id(file)):
            return digest(config)
        return self._vouched.get(file.location.path) or file.sha256()


def _by_id(file: DataFile) -> Document | None:
    """Return an adapter's config with its base named by id, or None if the base is in no store.

    The base's path would change when the store moves.
    """
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        config = json.loads(file.location.read())
        if base := StoredPath.parse(config["base_model_name_or_path"]):
            return dict(config, base_model_name_or_path=base.describe())
    return None


def stored_names(declared: Input) -> dict[str, DataFile]:
    """Return an input's files by their names in a closure, which tell a file from a folder."""
    return {
        f"{'file' if declared.is_file else 'folder'}/{n}": file
        for n, file in declared.files.items()
    }


def restore(store: Store, files: Mapping[str, str], folder: Path) -> Path:
    """Fetch an input that was stored under `stored_names`, and return its local path."""
    written = fetch_files(store, files, folder)
    if any(name.startswith("file/") for name in files):
        return written[0]
    (folder / "folder").mkdir(exist_ok=True)
    return folder / "folder"


def restore_source(store: Store, files: Mapping[str, str], folder: Path) -> Path:
    """Fetch a source's stored copy, and return its path: the only file, or else the folder."""
    written = fetch_files(store, files, folder)
    return folder if written[1:] else written[0]


def is_linked(path: str) -> bool:
    """Whether a worker reads an input in place: it is local, large, and safe from writes."""
    if not Location.parse(path).local or (declared := Input(path)).size <= MAX_STORED_DATA_BYTES:
        return False
    files = (file.location.path for file in declared.files.values())
    return landlock.stops_all_writes() or not any(os.access(file, os.W_OK) for file in files)


def bring(path: str, store: Store, stored: Mapping[str, str] | None, folder: Path) -> Path:
    """Return a local path with just the input's files, as copies or as links."""
    if stored is not None:
        return restore(store, stored, folder)
    declared = Input(path)
    return declared.copy_to(folder / ("file" if declared.is_file else "folder"), is_linked(path))


def with_local_inputs[N: Node](run: N) -> N:
    """Return the run with its remote inputs downloaded, for code that the launcher tries."""
    inputs = run.declared_inputs.items()
    remote = {setting: path for setting, path in inputs if is_url(path) and not why_missing(path)}
    return run.override({setting: _downloaded(path) for setting, path in remote.items()})


@functools.cache
def _downloaded(path: str) -> str:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="pinfold-"), True)
    return str(Input(path).copy_to(Path(folder, "input"), as_links=False))


def readable_with(path: str) -> list[str]:
    """Return all that must be readable for a local file or folder to be read.

    That includes the base of an adapter, if it is in a store: the adapter's digest names that node.
    """
    bases = []
    for config in (Path(path, _ADAPTER_CONFIG), Path(path, "adapter", _ADAPTER_CONFIG)):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            base = json.loads(config.read_bytes())["base_model_name_or_path"]
            bases += [base] if StoredPath.parse(base) and not is_url(base) else []
    return [path, *(target for root in (path, *bases) for target in with_link_targets(root))]


def require_digest(name: str, origin: str, copy: Path | None, expected: str) -> None:
    """Raise if an input lacks the expected digest. Check its copy if any, or else the original."""
    if not has_revision(origin) and Input(str(copy or origin)).digest() != expected:
        raise PinfoldError(
            f"The input {name} is not what its id was taken from: {origin} has changed. "
            "Launch again once it is whole."
        )


def program_digest(path: str) -> str:
    """Return the SHA-256 of a program's file."""
    real = Path(path).resolve()
    return remembered([str(real), *local_stat(real)], lambda: sha256_of(Location.parse(real)))

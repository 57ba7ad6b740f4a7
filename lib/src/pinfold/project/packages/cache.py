"""A package cache: locked files under their hashes, as `packages/SHA256/NAME` in any store."""

import functools
import hashlib
import html
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from pinfold.project.locks.lock import Locked
from pinfold.project.packages.index import file_name
from pinfold.spec.errors import PinfoldError
from pinfold.store.cache import cache_folder
from pinfold.store.location import Location
from pinfold.store.runs import Store


@dataclass(frozen=True)
class Cached:
    location: Location
    hash: str
    """The file's hash as a lock writes it: `sha256:HEX`."""

    @property
    def name(self) -> str:
        return self.location.name

    def copy_to(self, target: Path) -> None:
        fix = f"Delete {self.location}, and run `pinfold packages push` again."
        write_checked(self.location.download, target, self.hash, fix)


class PackageCache:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    @classmethod
    def on_this_machine(cls) -> "PackageCache":
        return cls(Location.parse(cache_folder("wheels")))

    @classmethod
    def in_store(cls, url: str) -> "PackageCache":
        return cls(Store.open(url).packages)

    def files_of(self, package: Locked) -> dict[str, Cached]:
        """Return the package's cached files that have a locked hash, for any platform, by name."""
        files = (file for value in package.hashes for file in self._by_hash.get(value, []))
        return {file.name: file for file in files}

    def place(self, name: str, hash: str) -> Cached:
        return Cached(self.folder / hash.removeprefix("sha256:") / name, hash)

    @functools.cached_property
    def _by_hash(self) -> dict[str, list[Cached]]:
        """The cached files by hash, from one listing. Hidden files are still being written."""
        files: dict[str, list[Cached]] = {}
        for path in self.folder.paths():
            sha256, _, name = path.partition("/")
            if name and "/" not in name and not name.startswith("."):
                file = self.place(name, f"sha256:{sha256}")
                files.setdefault(file.hash, []).append(file)
        return files


def file_hash(file: Path) -> str:
    with file.open("rb") as content:
        return f"sha256:{hashlib.file_digest(content, 'sha256').hexdigest()}"


def write_checked(write: Callable[[Path], object], target: Path, hash: str, fix: str) -> None:
    """Write a file under a temporary name, and rename it only if it has the expected hash."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        write(partial)
        if file_hash(partial) != hash:
            raise PinfoldError(f"{target.name} does not have the hash that is locked. {fix}")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def links_page(urls: Iterable[str]) -> bytes:
    """Return an HTML page of links for uv's `--find-links`."""
    lines = (f'<a href="{html.escape(url)}">{html.escape(file_name(url))}</a>\n' for url in urls)
    return "".join(lines).encode()

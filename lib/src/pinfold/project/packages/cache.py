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
    """As a lock writes it: `sha256:HEX`."""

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
        """By name: those that the lock names, for whichever platform."""
        files = (file for value in package.hashes for file in self._by_hash.get(value, []))
        return {file.name: file for file in files}

    def place(self, name: str, hash: str) -> Cached:
        return Cached(self.folder / hash.removeprefix("sha256:") / name, hash)

    @functools.cached_property
    def _by_hash(self) -> dict[str, list[Cached]]:
        """From one listing. A hidden file is one that is still being written."""
        found: dict[str, list[Cached]] = {}
        for path in self.folder.paths():
            sha256, _, name = path.partition("/")
            if name and "/" not in name and not name.startswith("."):
                file = self.place(name, f"sha256:{sha256}")
                found.setdefault(file.hash, []).append(file)
        return found


def file_hash(file: Path) -> str:
    with file.open("rb") as content:
        return f"sha256:{hashlib.file_digest(content, 'sha256').hexdigest()}"


def write_checked(write: Callable[[Path], object], target: Path, hash: str, fix: str) -> None:
    """The file gets its name only once it is whole and has the hash."""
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
    """What uv's `--find-links` reads."""
    lines = (f'<a href="{html.escape(url)}">{html.escape(file_name(url))}</a>\n' for url in urls)
    return "".join(lines).encode()

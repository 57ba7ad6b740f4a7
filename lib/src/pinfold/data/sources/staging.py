"""Copying a corpus between stores, in a way that can be interrupted and resumed."""

import contextlib
import glob
import hashlib
import itertools
import logging
import posixpath
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from pinfold.data.sources.files import (
    DataFile,
    digest_of_files,
    find_all,
    list_files,
    reading,
)
from pinfold.data.sources.manifest import NAME, Manifest, StagedFile
from pinfold.spec.errors import InputError, PinfoldError, describe_error
from pinfold.store import s3
from pinfold.store.location import Location, stat_of
from pinfold.store.multipart import Uploader, part_size

_REPORT_SECONDS = 5.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Staged:
    files: int
    bytes: int
    copied_files: int
    copied_bytes: int
    sha256: str
    """The corpus's digest, which goes into a run's id and which `Source.sha256` takes."""


class Stager:
    def __init__(
        self,
        source: str,
        destination: str,
        workers: int,
        raw: bool = False,
        format: str | None = None,
    ) -> None:
        if "*" in destination:
            raise InputError(f"{destination} is a pattern. Choose an empty folder or prefix.")
        self._folder = Location.parse(destination)
        self._files = _named(source, self._folder, raw, format)
        self._workers = workers
        self._raw = raw
        uses_s3 = source.startswith("s3://") or destination.startswith("s3://")
        self._client = s3.client(2 * workers) if uses_s3 else None
        self._giving_up = threading.Event()
        self._counting = threading.Lock()
        self._bytes_read = 0

    def run(self) -> Staged:
        manifest, present = self._look()
        todo = [name for name in self._files if not self._is_staged(name, manifest, present)]
        if todo or not manifest.complete or manifest.files.keys() != self._files.keys():
            manifest.files = {n: entry for n, entry in manifest.files.items() if n in self._files}
            manifest.complete = False
            for name in todo:
                manifest.files[name] = StagedFile(sha256=None, size=None, version=None, source=None)
            # Before the first file: a corpus that is half there must not pass for a whole one.
            manifest.write(self._folder)
            try:
                self._copy_all(todo, manifest)
                manifest.complete = True
            finally:
                manifest.write(self._folder)
        hashes = [(f, cast(str, manifest.files[name]["sha256"])) for name, f in self._files.items()]
        sizes = {name: file.size for name, file in self._files.items()}
        copied = sum(sizes[name] for name in todo)
        return Staged(len(sizes), sum(sizes.values()), len(todo), copied, digest_of_files(hashes))

    def _look(self) -> tuple[Manifest, dict[str, tuple[int, str | None]]]:
        """Return the destination's manifest, and the size and version of each file there.

        Raise if it holds other files, so that only what an earlier `stage` wrote is overwritten.
        """
        with reading(self._folder):
            manifest = Manifest.read(self._folder)
            stats = find_all(self._folder, self._raw) if self._folder.exists() else {}
        present = {posixpath.relpath(path, self._folder.path): stat for path, stat in stats.items()}
        if "." in present:
            raise InputError(f"{self._folder} is a file. Choose an empty folder or prefix.")
        staged = {NAME, *manifest.files} if manifest else set()
        if foreign := sorted(present.keys() - staged):
            raise InputError(
                f"{self._folder} already holds files that were not staged, such as {foreign[0]}. "
                "Choose an empty destination."
            )
        manifest = manifest or Manifest()
        if extra := sorted(manifest.files.keys() & present.keys() - self._files.keys()):
            raise InputError(
                f"{self._folder} holds {extra[0]}, which the source does not, so the two would be "
                "different corpora. Delete it, or choose an empty destination."
            )
        return manifest, present

    def _is_staged(
        self, name: str, manifest: Manifest, present: dict[str, tuple[int, str | None]]
    ) -> bool:
        file, sha256 = (
            self._files[name],
            name in present and manifest.vouches_for(name, *present[name]),
        )
        if not sha256 or present[name][0] != file.size:
            return False
        # A new timestamp alone, as after a fresh checkout, is no reason to copy.
        is_untouched = file.version and manifest.files[name]["source"] == file.version
        return bool(is_untouched or file.sha256() == sha256)

    def _copy_all(self, names: list[str], manifest: Manifest) -> None:
        total = sum(self._files[name].size for name in names)
        with ThreadPoolExecutor(self._workers) as parts, ThreadPoolExecutor(self._workers) as pool:
            uploader = Uploader(self._client, parts, self._workers)
            pending = {pool.submit(self._copy, name, uploader): name for name in names}
            started = time.monotonic()
            try:
                while pending:
                    with contextlib.suppress(TimeoutError):
                        for done in as_completed(list(pending), _REPORT_SECONDS):
                            manifest.files[pending.pop(done)] = done.result()
                    manifest.write(self._folder)
                    rate = self._bytes_read / 2**20 / (time.monotonic() - started)
                    _log.info(
                        f"{len(names) - len(pending):,} of {len(names):,} files, "
                        f"{self._bytes_read / 2**20:,.0f} of {total / 2**20:,.0f} MiB, "
                        f"{rate:,.0f} MiB/s"
                    )
            finally:
                self._giving_up.set()
                pool.shutdown(cancel_futures=True)

    def _copy(self, name: str, uploader: Uploader) -> StagedFile:
        file, target, hasher = self._files[name], self._folder / name, hashlib.sha256()
        try:
            with contextlib.closing(self._parts(file, hasher)) as parts:
                if str(target).startswith("s3://"):
                    uploader.upload(str(target), parts, file.size)
                else:
                    _write_and_check(target, parts, hasher)
            size, version = stat_of(target)
        except PinfoldError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            raise PinfoldError(
                f"Cannot copy {file} to {target}: {describe_error(error)}. "
                "The same command goes on from here."
            ) from error
        if size != file.size:
            raise PinfoldError(f"{target} has {size:,} bytes, not {file.size:,}. Stage it again.")
        return StagedFile(
            sha256=hasher.hexdigest(), size=size, version=version, source=file.version
        )

    def _parts(self, file: DataFile, hasher: Any) -> Generator[bytes, None, None]:
        size, length = part_size(file.size), 0
        with contextlib.closing(self._open(file)) as stream:
            while part := _read_fully(stream, size):
                if self._giving_up.is_set():
                    raise PinfoldError("Interrupted.")
                hasher.update(part)
                length += len(part)
                with self._counting:
                    self._bytes_read += len(part)
                yield part
        if length != file.size:
            raise PinfoldError(f"{file} changed while it was read. Stage it once it is whole.")

    def _open(self, file: DataFile) -> Any:
        if self._client and str(file).startswith("s3://"):
            bucket, _, key = file.location.path.partition("/")
            return self._client.get_object(Bucket=bucket, Key=key)["Body"]
        return file.location.open()


def _named(
    source: str, destination: Location, raw: bool, format: str | None
) -> dict[str, DataFile]:
    """Return the source's files by relative path, which keeps their order and so their digest."""
    files, origin = list_files(source, raw, format), Location.parse(source)
    fixed = itertools.takewhile(lambda part: not glob.has_magic(part), origin.path.split("/"))
    root = origin.path if origin.exists() else "/".join(fixed)
    if root == files[0].location.path:
        root = posixpath.dirname(root)
    elif f"{destination}/".startswith(f"{origin.sibling(root)}/") and origin.exists():
        raise InputError(f"{destination} is inside {source}. Choose a destination outside it.")
    named = {posixpath.relpath(file.location.path, root): file for file in files}
    if escaping := [name for name in named if name.startswith("../")]:
        raise InputError(f"{named[escaping[0]]} would land outside {destination}. Rename it.")
    return named


def _read_fully(stream: Any, size: int) -> bytes:
    """Read `size` bytes, or up to the end of the stream.

    A socket may give less than was asked for, and every part but the last must be whole.
    """
    part = b""
    while len(part) < size and (more := stream.read(size - len(part))):
        part += more
    return part


def _write_and_check(target: Location, parts: Iterator[bytes], hasher: Any) -> None:
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        with Path(scratch, "file").open("wb") as spool:
            spool.writelines(parts)
        target.upload(Path(scratch, "file"))
    with target.open() as copy:
        if hashlib.file_digest(cast(Any, copy), "sha256").digest() != hasher.digest():
            raise PinfoldError(f"{target} is not what was written to it. Check that store.")

"""A path on any fsspec file system, with the few operations that a store needs made safe.

fsspec's bulk operations read `[` and `*` in a name as a glob and its local writes are not atomic,
so local paths go through `pathlib` and remote ones through the one-file operations.
"""

import contextlib
import functools
import io
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from pinfold.spec.errors import InputError
from pinfold.spec.paths import is_url
from pinfold.store import s3
from pinfold.store.outages import deadline, patient

SHARDED_SCHEMES = ("s3://", "gs://")
"""The URL schemes on which each host can write its part of a checkpoint, as on a shared disk."""
Stat = tuple[int, str | None]
"""A file's size, and a version that changes whenever its content does, if the system can tell."""
READING_THREADS = 16
"""How many of a store's files are read at once."""
_READ_AHEAD_BYTES = 2**23
_DOWNLOAD_BYTES = 2**26
_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "xet_hash", "mtime", "modify")


def local_stat(path: str | Path) -> Stat:
    stat = os.stat(path)
    return stat.st_size, f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_ctime_ns}"


def stat_of(file: "Location") -> Stat:
    if not file.fs:
        return local_stat(file.path)
    file.fs.invalidate_cache(file.path)
    return remote_stat(patient(file.fs.info)(file.path))


def remote_stat(info: dict[str, Any]) -> Stat:
    return info["size"] or 0, next((str(info[k]) for k in _VERSION_KEYS if info.get(k)), None)


@dataclass(frozen=True)
class Location:
    path: str

    @classmethod
    def parse(cls, url: str | Path) -> "Location":
        text = str(url)
        if text.startswith(("file://", "local://")) or not is_url(text):
            return cls(os.path.abspath(os.path.expanduser(text.split("://", 1)[-1])))
        # A cloud's file system looks for credentials as soon as it is made, and `plan` must not.
        is_cloud = text.startswith(SHARDED_SCHEMES)
        if is_cloud:
            # `$BUCKET/` and `/name` give a doubled slash, which some clients keep and some drop.
            text = re.sub("(?<!:)/{2,}", "/", text)
        path = text.split("://", 1)[1] if is_cloud else _open(text)[1]
        return Remote(path.rstrip("/"), text.rstrip("/"), functools.cache(lambda: _open(text)[0]))

    def __truediv__(self, name: str) -> "Location":
        return Location(os.path.join(self.path, name))

    def __str__(self) -> str:
        return self.path

    def sibling(self, path: str) -> "Location":
        """Return another path on the same file system, as a listing gave it."""
        return Location(path)

    @property
    def fs(self) -> Any:
        """The fsspec file system, or None for this machine's disk."""
        return None

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def local(self) -> Path | None:
        return Path(self.path)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def names(self) -> list[str]:
        """Return the names in a folder, or none if there is no such folder."""
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def paths(self) -> list[str]:
        """Return the relative path of every file below a folder."""
        start = len(os.path.join(self.path, ""))
        files = (f"{folder}/{name}" for folder, _, names in os.walk(self.path) for name in names)
        return sorted(file[start:] for file in files if os.path.isfile(file))

    def listing(self) -> dict[str, Stat]:
        """Return each file's `Stat` by relative path, leaving out any that is deleted meanwhile."""
        stats = {}
        for name in self.paths():
            with contextlib.suppress(FileNotFoundError):
                stats[name] = local_stat(os.path.join(self.path, name))
        return stats

    def modified(self) -> float:
        return os.path.getmtime(self.path)

    def size(self) -> int:
        """Return the size in bytes of a file, or of all that a folder holds."""
        if os.path.isfile(self.path):  # Or a link to one, as in Hugging Face's cache.
            return os.path.getsize(self.path)
        paths = [Path(self.path), *Path(self.path).rglob("*")]
        return sum(path.lstat().st_size for path in paths if not path.is_dir())

    def open(self) -> BinaryIO:
        return open(self.path, "rb")

    def read(self, start: int = 0) -> bytes:
        """Return the content from an offset. A negative offset counts from the end."""
        with self.open() as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) + start) if start < 0 else start)
            return file.read()

    def read_range(self, start: int, end: int) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), end - start, start)

    def write(self, content: bytes) -> None:
        """Replace the file in one step: a reader, a crash or a full disk never leaves it torn."""
        with self._replacement() as partial:
            partial.write_bytes(content)

    def upload(self, source: Path) -> None:
        with self._replacement() as partial:
            shutil.copyfile(source, partial)

    def download(self, target: Path) -> None:
        shutil.copyfile(self.path, target)

    def create(self, content: bytes) -> bool:
        """Write the file only if nobody else has. Of several callers, exactly one gets True."""
        Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(self.path, "xb") as file:
                file.write(content)
        except FileExistsError:
            return False
        except OSError:
            self.remove()
            raise
        return True

    def remove(self) -> None:
        """Delete a file or a whole folder, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.path) if os.path.isdir(self.path) else os.unlink(self.path)

    @contextlib.contextmanager
    def building(self) -> Iterator[Path]:
        """Yield a local folder to fill, which replaces this folder only if the block succeeds."""
        partial = Location(self.path + ".partial")
        partial.remove()
        os.makedirs(partial.path)
        try:
            yield Path(partial.path)
            for file in Path(partial.path).rglob("*"):
                _flush(file)
            self.remove()
            os.rename(partial.path, self.path)
        finally:
            partial.remove()

    @contextlib.contextmanager
    def adding(self) -> Iterator[Path]:
        """Yield a local folder whose files are added to this folder by the end of the block."""
        os.makedirs(self.path, exist_ok=True)
        yield Path(self.path)

    @contextlib.contextmanager
    def fetched(self) -> Iterator[Path]:
        """Yield this folder as a local path. A remote folder is downloaded for the block."""
        yield Path(self.path)

    @contextlib.contextmanager
    def _replacement(self) -> Iterator[Path]:
        target = Path(self.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
        try:
            yield partial
            _flush(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Remote(Location):
    url: str
    connect: Callable[[], Any] = field(compare=False, repr=False)

    @property
    def fs(self) -> Any:
        return self.connect()

    def __truediv__(self, name: str) -> Location:
        return Remote(f"{self.path}/{name}", f"{self.url}/{name}", self.connect)

    def __str__(self) -> str:
        return self.url

    def sibling(self, path: str) -> Location:
        same_start = self.url.endswith(self.path)
        prefix = (
            self.url.removesuffix(self.path) if same_start else self.url.split("://")[0] + "://"
        )
        return Remote(path, prefix + path, self.connect)

    @property
    def local(self) -> None:
        return None

    @property
    def _fresh(self) -> Any:
        # Other processes write here too, so a cached listing may be out of date.
        self.fs.invalidate_cache()
        return self.fs

    @patient
    def exists(self) -> bool:
        return bool(self._fresh.exists(self.path))

    @patient
    def names(self) -> list[str]:
        try:
            paths = {path.rstrip("/") for path in self._fresh.ls(self.path, detail=False)}
        except FileNotFoundError as error:
            if "NoSuchBucket" in str(error.__cause__):
                bucket = self.path.partition("/")[0]
                raise InputError(
                    f"There is no bucket {bucket}. Create it, or fix {self}."
                ) from None
            return []
        return sorted(map(posixpath.basename, paths - {self.path}))

    @patient
    def paths(self) -> list[str]:
        return sorted(posixpath.relpath(path, self.path) for path in self._fresh.find(self.path))

    @patient
    def listing(self) -> dict[str, Stat]:
        infos = self._fresh.find(self.path, detail=True)
        return {posixpath.relpath(path, self.path): remote_stat(i) for path, i in infos.items()}

    @patient
    def modified(self) -> float:
        return float(self._fresh.modified(self.path).timestamp())

    @patient
    def size(self) -> int:
        return sum(info["size"] for info in self._fresh.find(self.path, detail=True).values())

    @patient
    def open(self) -> BinaryIO:
        file = self._fresh.open(self.path, "rb", block_size=_READ_AHEAD_BYTES)
        if blocks := getattr(file, "cache", None):  # Each later block is a request of its own.
            blocks.fetcher = patient(blocks.fetcher)
        # fsspec's own `readline` copies a whole block for each line.
        return io.BufferedReader(file)

    @patient
    def read(self, start: int = 0) -> bytes:
        # One request, so that a file replaced meanwhile is read as either version, whole.
        if start and start >= self._fresh.size(self.path):
            return b""
        if start < 0 and -start >= self.fs.size(self.path):
            start = 0
        return bytes(self._fresh.cat_file(self.path, start=start or None))

    @patient
    def read_range(self, start: int, end: int) -> bytes:
        return bytes(self.fs.cat_file(self.path, start=start, end=end))

    @patient
    def write(self, content: bytes) -> None:
        self._make_parent()
        self.fs.pipe_file(self.path, content)

    @patient
    def upload(self, source: Path) -> None:
        self._make_parent()
        self.fs.put_file(str(source), self.path)

    @patient
    def download(self, target: Path) -> None:
        if not self.url.startswith(SHARDED_SCHEMES):
            self.fs.get_file(self.path, str(target))
            return
        # Download in pieces, since each request has a timeout.
        size = stat_of(self)[0]
        with target.open("wb") as file:
            for start in range(0, size, _DOWNLOAD_BYTES):
                file.write(self.read_range(start, min(size, start + _DOWNLOAD_BYTES)))

    @patient
    def create(self, content: bytes) -> bool:
        self._make_parent()
        try:
            self.fs.pipe_file(self.path, content, mode="create")
        except OSError:
            # s3fs reports a lost race as EINVAL, not as FileExistsError.
            if self.exists():
                return False
            raise
        return True

    @patient
    def remove(self) -> None:
        for path in self._fresh.find(self.path):
            self.fs.rm_file(path)

    @contextlib.contextmanager
    def building(self) -> Iterator[Path]:
        with self.adding() as folder:
            yield folder
            self.remove()

    @contextlib.contextmanager
    def adding(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
            yield Path(scratch)
            for file in filter(Path.is_file, Path(scratch).rglob("*")):
                (self / file.relative_to(scratch).as_posix()).upload(file)

    @contextlib.contextmanager
    def fetched(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
            for path in self._fresh.find(self.path):
                target = Path(scratch, posixpath.relpath(path, self.path))
                target.parent.mkdir(parents=True, exist_ok=True)
                self.sibling(path).download(target)
            yield Path(scratch)

    def _make_parent(self) -> None:
        # Object stores have no folders, and their `makedirs` would create a mistyped bucket.
        if not self.fs.async_impl:
            self.fs.makedirs(posixpath.dirname(self.path), exist_ok=True)


def _open(url: str) -> tuple[Any, str]:
    import fsspec

    if url.startswith("s3://"):
        from pinfold.store.s3_file_systems import SingleTry

        s3.configure_fsspec()
        return SingleTry(), SingleTry._strip_protocol(url)
    for scheme in ("gs", "gcs"):
        fsspec.config.conf.setdefault(scheme, {})["requests_timeout"] = deadline()
    try:
        fs, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:
        raise InputError(f"Cannot open {url}: {error}") from error
    return fs, path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

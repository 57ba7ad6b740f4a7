"""Files of a Hugging Face repository at a commit."""

import hashlib
import posixpath
import re
import zlib
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path

from pinfold.store.cache import cache_folder, remembered
from pinfold.store.checksums import faults_in, spelled
from pinfold.store.documents import UnreadableError, damaged, digest, encode, read_sealed, sealed
from pinfold.store.leases import lease
from pinfold.store.location import Location, local_stat

_CHECKSUMS = "checksums.json"


def download(path: str, name: str, required: bool = True) -> Path | None:
    """Download a file into Hugging Face's cache. `path` is `hf://OWNER/MODEL@COMMIT[/FOLDER]`."""
    from huggingface_hub import errors, hf_hub_download

    repository, revision, name = _address(path, name)
    try:
        file = Path(hf_hub_download(repository, name, revision=revision))
    except errors.EntryNotFoundError as error:
        # A mirror's 404 lacks the header by which the client knows a missing file.
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if required or getattr(response, "status_code", None) != 404:
            raise
        return None
    _check_download(file.resolve())
    return file


def read_range(path: str, name: str, start: int, end: int) -> bytes:
    """Return some bytes of a file, without downloading the rest of it."""
    import huggingface_hub as client
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    repository, revision, name = _address(path, name)
    if isinstance(cached := client.try_to_load_from_cache(repository, name, None, revision), str):
        return Location.parse(cached).read_range(start, end)
    url = client.hf_hub_url(repository, name, revision=revision)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
    session = client.get_session()
    with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            raise OSError(f"the hub answered {response.status_code} when asked for part of {name}")
        return bytes(response.read())


def _address(path: str, name: str) -> tuple[str, str, str]:
    """Return a file's repository, its commit, and its path in the repository."""
    repository, _, rest = path.removeprefix("hf://").partition("@")
    revision, _, folder = rest.partition("/")
    return repository, revision, posixpath.join(folder, name)


def small_files(path: str, names: Sequence[str], kind: str) -> Path:
    """Return a cached folder with the first of these files, and those of the rest that exist.

    A commit never changes, so the hub is asked only once, for absent files too.
    """
    import filelock

    folder = cache_folder(kind) / digest(path)
    lease(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not _is_whole(Location.parse(folder)):
            base = path.removesuffix(f"/{names[0]}")
            downloads = {name: download(base, name, name == names[0]) for name in names}
            files = {name: file.read_bytes() for name, file in downloads.items() if file}
            with Location.parse(folder).building() as partial:
                for name, content in with_checksums(files).items():
                    Location.parse(partial / name).write(content)
    return folder


def with_checksums(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the files with a file of their checksums added, as `small_files` caches them."""
    listed = {n: {"size": len(c), "crc32": spelled(zlib.crc32(c))} for n, c in files.items()}
    return {**files, _CHECKSUMS: encode(sealed({"files": listed}))}


def _is_whole(folder: Location) -> bool:
    try:
        listed = read_sealed(folder / _CHECKSUMS, ["files", "sha256"])
    except UnreadableError:
        return False
    return listed is not None and not faults_in(folder, listed["files"], "touched")


def _check_download(blob: Path) -> None:
    """Raise if a downloaded file does not have the hash that it is named by.

    The client names a file by the hub's hash of it: git's, or for a large one its SHA-256.
    """
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", blob.name):
        return
    size, version = local_stat(blob)

    def hashed() -> str:
        hasher = hashlib.sha256() if len(blob.name) == 64 else hashlib.sha1(b"blob %d\0" % size)
        with blob.open("rb") as file:
            return hashlib.file_digest(file, lambda: hasher).hexdigest()

    if remembered([str(blob), size, version], hashed) != blob.name:
        why = "its content does not have the hub's hash"
        raise damaged(blob, why, "Delete it, and it is downloaded again.")

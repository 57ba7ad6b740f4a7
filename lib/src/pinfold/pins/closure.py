"""Copying what a run is launched with into the store, so that it outlives the experiment."""

import hashlib
import time
from collections.abc import Mapping
from pathlib import Path

from pinfold.data.files import list_files
from pinfold.data.tokenizer import Tokenizer
from pinfold.pins import harness
from pinfold.pins.audit.secrets import refuse_credentials
from pinfold.pins.modules import modules_of
from pinfold.pins.project import LOCK, MANIFEST, Project
from pinfold.spec.data import Source, is_url
from pinfold.spec.errors import PinfoldError
from pinfold.spec.run import Run
from pinfold.spec.secrets import refuse_secrets
from pinfold.store.documents import Document, damaged
from pinfold.store.runs import Store

_REFRESH_SECONDS = 3600
_OBJECT_FIX = "Restore it, or delete it and launch a run with the same files."
MAX_STORED_DATA_BYTES = 256 * 2**20
"""A larger source, or a remote one, stays where it is; the run's id still holds its digest."""


def store_closure(
    store: Store | None, project: Project, run: Run, secrets: dict[str, str]
) -> Document:
    """File names and hashes, by what they are for. Each file is at `store.object(hash)`.

    With no store, nothing is written.
    """
    own_files = [project.folder / MANIFEST, project.folder / LOCK, *project.folder.glob("*.py")]
    for file in own_files:
        refuse_secrets(file.read_bytes(), file, secrets)
        refuse_credentials(file)
    wheel_name, wheel = harness.wheel()
    # Only to show a job, nothing is downloaded.
    path = run.data.tokenizer
    tokenizer = {} if not path or (store is None and is_url(path)) else Tokenizer.load(path).files
    code = modules_of(run.torch.module, project.folder) if run.torch else {}
    return {
        "harness": {wheel_name: put_object(store, wheel)},
        "experiment": {
            file.name: put_object(store, file.read_bytes()) for file in sorted(own_files)
        },
        **(
            {"code": {name: put_object(store, text.encode()) for name, text in code.items()}}
            if code
            else {}
        ),
        "tokenizer": {name: put_object(store, content) for name, content in tokenizer.items()},
        **{split: _put_source(store, source) for split, source in run.data.sources.items()},
    }


def fetch_files(store: Store, files: Mapping[str, str], folder: Path) -> list[Path]:
    """Write one part of a closure into a folder, checking each file against its hash."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, sha256 in files.items():
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise PinfoldError(f"The run's record names a file outside its closure: {name!r}.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(read_object(store, sha256))
    return [folder / name for name in files]


def read_object(store: Store, sha256: str) -> bytes:
    try:
        content = store.object(sha256).read()
    except FileNotFoundError:
        raise PinfoldError(
            f"{store.object(sha256)} is missing. Copy a run with its store's objects/."
        ) from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise damaged(store.object(sha256), "its content does not have its hash", _OBJECT_FIX)
    return content


def put_object(store: Store | None, content: bytes) -> str:
    sha256 = hashlib.sha256(content).hexdigest()
    if store is None:
        return sha256
    # An old copy is written again, so that `pinfold gc` does not take it before a record names it.
    stored = store.object(sha256)
    is_fresh = stored.exists() and time.time() - stored.modified() <= _REFRESH_SECONDS
    if not is_fresh or (
        stored.read() != content if stored.local else stored.size() != len(content)
    ):
        stored.write(content)
    return sha256


def _put_source(store: Store | None, source: Source) -> dict[str, str] | None:
    if is_url(source.path):
        return None
    files = list_files(source.path, source.raw)
    if sum(file.size for file in files) > MAX_STORED_DATA_BYTES:
        return None
    if source.raw:
        return {str(file.raw_name): put_object(store, file.location.read()) for file in files}
    # The number keeps the files' order, and keeps apart equal names from two folders.
    return {
        f"{number:06}-{file.location.name}": put_object(store, file.location.read())
        for number, file in enumerate(files)
    }

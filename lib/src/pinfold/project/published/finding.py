"""Finding a published result's files, and checking that they are the ones that were published."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from pinfold.data.sources.inputs import Input
from pinfold.project.locks.entries import Publication
from pinfold.spec.errors import InputError
from pinfold.spec.paths import is_url
from pinfold.store.credentials import credentials_problem
from pinfold.store.damage import export_faults
from pinfold.store.outputs import output_faults
from pinfold.store.records import Record
from pinfold.store.runs import NodeFolder, Store, is_artifact

ARCHIVED_RESULTS = ".pinfold-published"
"""The store in which an archived experiment keeps the published results that it reads."""


class LostError(InputError):
    """A published result's files are gone."""


def hashes_of(folder: NodeFolder, record: Record) -> dict[str, str]:
    """Return the digest of each of a finished node's folders that other nodes may read."""
    parts = ["out"] if is_artifact(record) else sorted(record["exports"])
    return {part: Input(str(folder.location / part)).digest() for part in parts}


def store_of(publication: Publication, root: Path) -> Store:
    """Return the store that a result was published in, for the monorepo at `root`."""
    where = publication["store"]
    return Store.open(where if is_url(where) else str(root / where))


def folder_in(store: Store, publication: Publication) -> NodeFolder:
    return (store.artifacts if publication["kind"] == "artifact" else store).run(publication["id"])


def find_published(publication: Publication, stores: Iterable[Store]) -> NodeFolder:
    """Return the first of the stores' copies of a result that has the published bytes."""
    name, changed, searched = publication["name"], None, []
    for store in stores:
        if problem := credentials_problem(str(store.location)):
            raise InputError(f"{name} is in {store.location}. {problem}")
        searched.append(str(store.location))
        folder = folder_in(store, publication)
        record = folder.status().record
        if record and record["state"] == "done" and _has_files(folder, record, publication):
            if not (why := _difference(folder, record, publication)):
                return folder
            changed = changed or f"{name} in {folder.location} is not what was published: {why}."
    version = shlex.quote(f"{name}@{publication['id']}")
    command = f"`uv run pinfold restore {version}`"
    if changed:
        raise InputError(f"{changed} Move that folder away, and rebuild it with {command}.")
    raise LostError(
        f"The files of {name} are no longer in {searched[-1]}. Rebuild them, under the pin that "
        f"made them, with {command}."
    )


def _has_files(folder: NodeFolder, record: Record, publication: Publication) -> bool:
    if is_artifact(record) and not (record["files"] or record.get("files_sha256")):
        return True  # Its function wrote nothing, and an object store has no empty folders.
    parts = list(publication["hashes"]) or ["checkpoints"]
    return all((folder.location / part).names() for part in parts)


def _difference(folder: NodeFolder, record: Record, publication: Publication) -> str | None:
    if record.get("weights_sha256") != publication["weights_sha256"]:
        return "it has other weights"
    for part, expected in publication["hashes"].items():
        if is_artifact(record):
            faults = output_faults(folder, record)
        else:
            faults = export_faults(folder, record, part) if part in record["exports"] else []
        if faults:
            return f"{faults[0].path.removeprefix(f'{folder.location}/')}: {faults[0].why}"
        if Input(str(folder.location / part)).digest() != expected:
            return f"{part}/ has other bytes"
    return None

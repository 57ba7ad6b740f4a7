"""`manifest.json`: the hashes of a staged corpus, so that its digest needs no reading."""

import json
import posixpath
from dataclasses import dataclass, field
from typing import TypedDict

from pinfold.store.documents import damaged, decode, write_document
from pinfold.store.location import Location

NAME = "manifest.json"
_KIND = "pinfold corpus"


class StagedFile(TypedDict):
    """A file of the corpus. Every field is None until it has been copied."""

    sha256: str | None
    size: int | None
    version: str | None
    """The file system's version of the copy. A later write changes it."""
    source: str | None
    """The version of the file that it was copied from."""


@dataclass
class Manifest:
    files: dict[str, StagedFile] = field(default_factory=dict)
    """The files, by their names in the folder."""
    complete: bool = False

    @classmethod
    def read(cls, folder: Location) -> "Manifest | None":
        """Return a folder's manifest, or None if it has none or another tool wrote the file."""
        file = folder / NAME
        content = file.read() if file.exists() else b""
        if json.dumps(_KIND).encode() not in content:
            return None
        document = decode(content, file, ["files", "complete"])
        files = document.get("files")
        if not isinstance(files, dict) or not all(map(_is_entry, files.values())):
            raise damaged(file, "a file in it is not described")
        return cls(files, bool(document["complete"]))

    def write(self, folder: Location) -> None:
        files = dict(sorted(self.files.items()))
        write_document(folder / NAME, {"kind": _KIND, "complete": self.complete, "files": files})

    def vouches_for(self, name: str, size: int, version: str | None) -> str | None:
        """Return a file's recorded hash, unless the file has been replaced since it was staged."""
        entry = self.files.get(posixpath.normpath(name))
        is_same = entry and version and (entry["size"], entry["version"]) == (size, version)
        return entry["sha256"] if entry and is_same else None


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and {"sha256", "size", "version", "source"} <= entry.keys()

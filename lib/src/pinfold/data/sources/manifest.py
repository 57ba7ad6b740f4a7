"""`manifest.json`: the hashes of a staged corpus, so that its digest needs no reading."""

import json
import posixpath
from dataclasses import dataclass, field

from pinfold.store.documents import Document, damaged, decode, write_document
from pinfold.store.location import Location

NAME = "manifest.json"
_KIND = "pinfold corpus"


@dataclass
class Manifest:
    files: dict[str, Document] = field(default_factory=dict)
    """Each file's `sha256`, `size`, `version` and `source` version, by its name in the folder."""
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
        return str(entry["sha256"]) if entry and is_same else None


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and {"sha256", "size", "version", "source"} <= entry.keys()

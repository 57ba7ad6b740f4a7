"""A part of a data file: the unit that is read, and whose results are cached by content."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pinfold.data.sources.file_names import split_name
from pinfold.data.sources.files import DataFile, digest_of_files, hashed_files
from pinfold.spec.errors import InputError
from pinfold.spec.paths import has_revision
from pinfold.spec.sources import Source
from pinfold.store.documents import digest
from pinfold.store.location import Location

PART_BYTES = 32 * 2**20
_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class Part:
    """The lines or row groups of a file that start between two byte offsets.

    If the file turns out not to be splittable, its first part has all of it.
    """

    file: DataFile
    sha256: str = ""
    """The hash of the whole file."""
    number: int = 0
    """The index of the file within its source."""
    start: int = 0
    end: int | None = None
    """The offset at which the part ends, or None for a whole file."""

    @functools.cached_property
    def key(self) -> str:
        return digest([self.sha256, self.file.format, self.start, self.end])[:32]

    @property
    def size(self) -> int:
        return (self.file.size if self.end is None else self.end) - self.start

    def place(self, line: int) -> str:
        """Return a row's file and line, for a message.

        `line` counts from the part's start, except in Parquet and Arrow, where it is the file's
        row.
        """
        if self.file.format in ("parquet", "arrow"):
            return f"{self.file}, row {line}"
        return f"{self.file}:{self.line_in_file(line)}"

    def line_in_file(self, line: int) -> int:
        return line + self._lines_before

    @functools.cached_property
    def _lines_before(self) -> int:
        if not self.start or self.file.format in ("parquet", "arrow"):
            return 0
        # Up to the byte before the part, and then the line that this byte belongs to.
        starts = range(0, self.start - 1, _CHUNK_BYTES)
        read = self.file.location.read_range
        chunks = (read(at, min(at + _CHUNK_BYTES, self.start - 1)) for at in starts)
        return 1 + sum(chunk.count(b"\n") for chunk in chunks)

    def to_list(self) -> list[Any]:
        file = self.file
        described = [str(file.location), file.format, file.size, file.version, file.original]
        return [*described, self.sha256, self.number, self.start, self.end]

    @classmethod
    def from_list(cls, values: list[Any]) -> "Part":
        url, format, size, version, original, *rest = values
        return cls(DataFile(Location.parse(url), format, size, version, None, original), *rest)


def checked_parts(
    source: Source, expected: str, splits: bool = True, part_bytes: int | None = None
) -> list[Part]:
    """Return a source's parts, or raise if its digest is not the one `expected` at planning."""
    files = hashed_files(source)
    if not has_revision(source.path) and (actual := digest_of_files(files)) != expected:
        raise InputError(
            f"The data at {source.path} has changed: its sha256 is {actual}, and the launch began "
            f"with {expected}. Launch again once it is whole, or update the source's sha256."
        )
    if source.text_unit != "line" and all(file.format != "text" for file, _ in files):
        raise InputError(
            f"text_unit is for text files, and {source.path} has none. Leave it unset."
        )
    return parts_of(files, source.text_unit, splits, part_bytes)


def parts_of(
    files: Iterable[tuple[DataFile, str]],
    text_unit: str,
    splits: bool,
    part_bytes: int | None = None,
) -> list[Part]:
    """Split files, given with their hashes, into parts without reading them."""
    parts = []
    for number, (file, sha256) in enumerate(files):
        is_split = splits and _may_split(file, text_unit)
        count = round(file.size / (part_bytes or PART_BYTES)) if is_split else 1
        if count < 2:
            parts.append(Part(file, sha256, number))
            continue
        cuts = [file.size * n // count for n in range(count + 1)]
        parts += (Part(file, sha256, number, cuts[n], cuts[n + 1]) for n in range(count))
    return parts


def _may_split(file: DataFile, text_unit: str) -> bool:
    has_lines = file.format == "jsonl" or (file.format == "text" and text_unit == "line")
    return file.format == "parquet" or (has_lines and not split_name(file.location.name)[2])

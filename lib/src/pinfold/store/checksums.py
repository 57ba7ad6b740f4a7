"""Checksums of a folder's files, taken when they are written and verified later.

The checksum is CRC-32: it need only catch accidents, and SHA-256 is several times slower than a
disk.
"""

import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from pinfold.store.cache import remembered
from pinfold.store.location import READING_THREADS, Location
from pinfold.store.outages import patient
from pinfold.store.records import Checksum

Depth = Literal["all", "touched", "quick"]
"""Which files are read: `touched` spares those that nobody has written or copied since, and `quick`
large remote ones too."""
_CHUNK_BYTES = 2**22
_LARGE_BYTES = 2**24


def take_checksums(folder: Location, names: Iterable[str] | None = None) -> dict[str, Checksum]:
    listing = folder.listing()
    chosen = sorted(listing if names is None else names)
    with ThreadPoolExecutor(READING_THREADS) as pool:
        sums = pool.map(crc32, (folder / name for name in chosen))
    return {
        name: {"size": listing[name][0], "crc32": value, "version": listing[name][1]}
        for name, value in zip(chosen, sums, strict=True)
    }


def as_copied_to(folder: Location, checksums: Mapping[str, Checksum]) -> dict[str, Checksum]:
    """Return the checksums, with the versions that the files have in the folder of their copies."""
    listing = folder.listing()
    return {name: entry | {"version": listing[name][1]} for name, entry in checksums.items()}


def faults_in(
    folder: Location, checksums: Mapping[str, Checksum], depth: Depth = "all"
) -> dict[str, str]:
    """Return what is wrong with each file that does not match its checksum."""
    listing, thorough = folder.listing(), depth == "all"

    def fault(name: str) -> str | None:
        entry, file = checksums[name], folder / name
        if name not in listing:
            return "it is missing"
        size, version = listing[name]
        if size != entry["size"]:
            return f"it has {size:,} bytes, and was written with {entry['size']:,}"
        is_untouched = version and version == entry.get("version")
        is_large_remote = depth == "quick" and size > _LARGE_BYTES and not file.local
        if not thorough and (is_untouched or is_large_remote):
            return None
        if thorough or size <= _LARGE_BYTES or not version:
            actual = crc32(file)
        else:
            actual = remembered(["crc32", str(file), size, version], lambda: crc32(file))
        return None if actual == entry["crc32"] else "its content is not what was written"

    with ThreadPoolExecutor(READING_THREADS) as pool:
        faults = list(pool.map(fault, checksums) if thorough else map(fault, checksums))
    return {name: why for name, why in zip(checksums, faults, strict=True) if why}


@patient
def crc32(file: Location, size: int | None = None) -> str:
    """Return the CRC-32 of a file, or of its first `size` bytes."""
    value, left = 0, float("inf") if size is None else size
    with file.open() as stream:
        while chunk := stream.read(int(min(_CHUNK_BYTES, left))):
            value, left = zlib.crc32(chunk, value), left - len(chunk)
    return spelled(value)


def spelled(crc: int) -> str:
    return f"{crc:08x}"

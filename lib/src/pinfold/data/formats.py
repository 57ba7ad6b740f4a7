"""What a file's name says of its format."""

import posixpath

KNOWN = "Parquet (.parquet), JSON lines (.jsonl) and text (.txt), the last two also as .gz or .zst"
_FORMATS = {
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".txt": "text",
    ".text": "text",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")


def split_name(name: str) -> tuple[str, str, str]:
    """The stem, the format's ending, and the compression's if there is one."""
    stem, last = posixpath.splitext(name)
    return (*posixpath.splitext(stem), last) if last.lower() in _COMPRESSED else (stem, last, "")


def format_of(name: str) -> str | None:
    return _FORMATS.get(split_name(name)[1].lower())

"""What a file's name says of its format."""

import posixpath

KNOWN = (
    "Parquet (.parquet), Arrow (.arrow), JSON (.jsonl, .json), CSV (.csv), TSV (.tsv) and text "
    "(.txt), the last four also as .gz, .zst, .bz2 or .xz"
)
_FORMATS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".text": "text",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


def split_name(name: str) -> tuple[str, str, str]:
    """Return a name's stem, its format's ending, and its compression's ending if it has one."""
    stem, last = posixpath.splitext(name)
    return (*posixpath.splitext(stem), last) if last.lower() in _COMPRESSED else (stem, last, "")


def format_of(name: str, declared: str | None = None) -> str | None:
    if declared:
        return _FORMATS.get(f".{declared}")
    return _FORMATS.get(split_name(name)[1].lower())

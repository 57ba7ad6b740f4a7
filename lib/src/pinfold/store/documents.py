"""Stored JSON files. Each states its format, so that no reader has to guess at a newer one."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, cast

import msgspec

from pinfold.spec.errors import PinfoldError
from pinfold.store.location import Location

FORMAT = 1
Document = dict[str, Any]
"""JSON whose shape another program decides, or that has yet to be read as a typed shape."""


class UnreadableError(PinfoldError):
    """A stored file is damaged, or comes from a newer pinfold."""

    def __init__(self, message: str, path: str = "", why: str = "") -> None:
        super().__init__(message)
        self.path, self.why = path, why or message


class NewerFormatError(UnreadableError):
    pass


def encode(document: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **document}, indent=1, allow_nan=False).encode() + b"\n"


def write_document(location: Location, document: Mapping[str, Any]) -> None:
    location.write(encode(document))


def sealed(document: Mapping[str, Any]) -> Document:
    """Return the document with a seal: a `sha256` of the rest of its content."""
    content = {key: value for key, value in document.items() if key not in ("format", "sha256")}
    return content | {"sha256": digest(content)}


def is_as_sealed(document: Mapping[str, Any]) -> bool:
    """Return whether a document matches its seal, or has none."""
    try:
        return "sha256" not in document or sealed(document)["sha256"] == document["sha256"]
    except ValueError:  # It has gained a number that is not finite.
        return False


def read_as[T](shape: type[T], location: Location, must_be_sealed: bool = False) -> T | None:
    """Read a file as one of the shapes in `records`. Return None if there is no such file."""
    document = (read_sealed if must_be_sealed else read_document)(location)
    return None if document is None else _as_shape(shape, document, location)


def decode_as[T](shape: type[T], content: bytes, location: Location) -> T:
    return _as_shape(shape, decode(content, location, ()), location)


def _as_shape[T](shape: type[T], document: Document, location: Location) -> T:
    try:
        msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        raise damaged(location, str(error).replace("`", "").replace("$.", "")) from None
    return cast(T, document)


def read_sealed(location: Location, required: Iterable[str] = ()) -> Document | None:
    document = read_document(location, required)
    if document and not is_as_sealed(document):
        raise damaged(location, "its content is not what was written")
    return document


def read_document(location: Location, required: Iterable[str] = ()) -> Document | None:
    """Return the file's content, or None if there is no such file."""
    try:
        return decode(location.read(), location, required)
    except (FileNotFoundError, NotADirectoryError):
        return None


def decode(content: bytes, location: Location, required: Iterable[str]) -> Document:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise damaged(location, str(error)) from error
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise damaged(location, "it states no format")
    if document["format"] > FORMAT:
        raise NewerFormatError(
            f"{location} has format {document['format']}, from a newer pinfold; this one reads up "
            f"to format {FORMAT}. Open it with the harness that wrote it, or a later one."
        )
    if missing := [key for key in required if key not in document]:
        raise damaged(location, f"it lacks {', '.join(missing)}")
    return document


def damaged(location: object, why: str, fix: str | None = None) -> UnreadableError:
    fix = fix or "Restore it from a backup, or move its folder away."
    return UnreadableError(f"{location} is damaged ({why}). {fix}", str(location), why)


def digest(value: object) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()

"""Tokenizing a source, once, into flat files. Memory does not grow with the corpus."""

import array
import bisect
import contextlib
import hashlib
import importlib.metadata
import itertools
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.data.blocks import ArrayFile, read_array
from pinfold.data.cached import build_once
from pinfold.data.files import DataFile, files_of, list_files, require_unchanged
from pinfold.data.readers import Document, place, read_documents
from pinfold.data.tokenizer import Tokenizer
from pinfold.spec.data import Source
from pinfold.spec.errors import InputError, describe_error

TOKEN_TYPE = "<u4"
_INDEX_COLUMNS = ("length", "line", "fingerprint")
_BATCH_CHARACTERS = 2**19
_BATCH_DOCUMENTS = 1024
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """`tokens` holds the documents end to end; `index`, three 64-bit numbers for each."""

    folder: Path
    documents: int
    tokens: int
    """End-of-document tokens included."""
    blank: int
    """Rows left out because they hold no token."""
    unknown: int
    first_unknown: int | None
    longest: int
    longest_document: int
    first_documents: list[int]
    """For each file, the number of documents before it."""

    def column(self, name: str, chunk: int = 2**16) -> Iterator[Any]:
        """One number for each document, as arrays of at most `chunk`."""
        width = len(_INDEX_COLUMNS)
        with ArrayFile(self.folder / "index", "<i8") as file:
            for start in range(0, self.documents, chunk):
                numbers = file.read(start * width, chunk * width)
                yield numbers[_INDEX_COLUMNS.index(name) :: width]

    def locate(self, document: int, source: Source) -> str:
        """The file and line that a document came from."""
        _, line, _ = read_array(self.folder / "index", "<i8", document * len(_INDEX_COLUMNS), 3)
        files = list_files(source.path)
        return place(files[bisect.bisect_right(self.first_documents, document) - 1], int(line))


def tokenize(source: Source, source_digest: str, tokenizer: Tokenizer) -> Corpus:
    inputs = {
        "source": source_digest,
        "column": source.column,
        "text_unit": source.text_unit,
        "tokenizer": tokenizer.sha256,
        "library": importlib.metadata.version("tokenizers"),
    }
    folder, summary = build_once(
        "tokens", inputs, lambda new: _build(new, source, source_digest, tokenizer)
    )
    return Corpus(folder, **summary)


def _build(folder: Path, source: Source, expected: str, tokenizer: Tokenizer) -> dict[str, Any]:
    files = files_of(source)
    if source.text_unit != "line" and all(file.format != "text" for file in files):
        raise InputError(
            f"text_unit is for text files, and {source.path} has none. Leave it unset."
        )
    _log.info("Tokenizing %s", source.path)
    reported = time.monotonic()
    with contextlib.closing(_Writer(folder, tokenizer)) as writer:
        for number, file in enumerate(files, 1):
            writer.first_documents.append(writer.documents)
            for batch in _batches(read_documents(file, source)):
                writer.add(batch, _encode(tokenizer, batch, file))
                if time.monotonic() - reported > 10:
                    reported = time.monotonic()
                    _log.info(
                        "  %s tokens, file %d of %d", f"{writer.tokens:,}", number, len(files)
                    )
    require_unchanged(source, expected)
    return writer.summary()


class _Writer:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._token_file = (folder / "tokens").open("wb")
        self._index_file = (folder / "index").open("wb")
        self._unknown_id = tokenizer.special_id("unk")
        self._unknown_text = tokenizer.special_tokens.get("unk", "")
        if self._unknown_id == tokenizer.eos_id:
            self._unknown_id = None
        self.documents = self.tokens = self.blank = self.unknown = 0
        self.longest = self.longest_document = 0
        self.first_unknown: int | None = None
        self.first_documents: list[int] = []

    def add(self, documents: Iterable[Document], encoded: Iterable[list[int]]) -> None:
        for document, ids in zip(documents, encoded, strict=True):
            if len(ids) < 2 or not document.text.strip():
                self.blank += 1
                continue
            content = array.array("I", ids).tobytes()
            fingerprint = hashlib.blake2b(content, digest_size=8).digest()
            self._token_file.write(content)
            self._index_file.write(array.array("q", [len(ids), document.line]).tobytes())
            self._index_file.write(fingerprint)
            self._count_unknown(document.text, ids)
            if len(ids) > self.longest:
                self.longest, self.longest_document = len(ids), self.documents
            self.documents += 1
            self.tokens += len(ids)

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def close(self) -> None:
        with self._index_file:
            self._token_file.close()

    def _count_unknown(self, text: str, ids: list[int]) -> None:
        if self._unknown_id is None:
            return
        # A text that spells out the unknown token means it.
        unknown = ids.count(self._unknown_id) - text.count(self._unknown_text)
        if unknown > 0:
            self.unknown += unknown
            self.first_unknown = (
                self.documents if self.first_unknown is None else self.first_unknown
            )


def _batches(documents: Iterator[Document]) -> Iterator[list[Document]]:
    while True:
        batch, characters = [], 0
        for document in itertools.islice(documents, _BATCH_DOCUMENTS):
            batch.append(document)
            characters += len(document.text)
            if characters >= _BATCH_CHARACTERS:
                break
        if not batch:
            return
        yield batch


def _encode(tokenizer: Tokenizer, batch: list[Document], file: DataFile) -> list[list[int]]:
    try:
        return tokenizer.encode([document.text for document in batch])
    except Exception as error:  # The library raises plain Exception, and names no text.
        if len(batch) > 1:
            return [ids for one in batch for ids in _encode(tokenizer, [one], file)]
        raise InputError(
            f"{place(file, batch[0].line)}: the tokenizer {tokenizer.path} cannot encode this "
            f"({describe_error(error)}). Is it the right one for this data?"
        ) from error

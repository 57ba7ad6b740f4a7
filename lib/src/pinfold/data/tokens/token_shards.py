"""Tokenizing parts of a source into a shard."""

import array
import hashlib
import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from pinfold.data.formats.readers import read_documents
from pinfold.data.shards.cached import code_digest, folder_in
from pinfold.data.shards.shelf import PartFacts, Recipe, Shelf
from pinfold.data.sources.parts import Part
from pinfold.data.tokens.encoding import Encoder
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.spec.errors import InputError, PinfoldError, describe_error
from pinfold.spec.sources import Source
from pinfold.store.documents import digest
from pinfold.store.location import Location
from pinfold.store.records import SettingsJson

INDEX_COLUMNS = ("length", "line", "unknown", "fingerprint")
"""A shard's `index` has these 64-bit numbers for each document, and `tokens` the ids."""
_DECIDING_CODE = (
    *("formats/csv_rows.py", "formats/headless.py", "formats/json_rows.py", "formats/readers.py"),
    *("formats/streams.py", "shards/blocks.py", "tokens/encoding.py", "tokens/token_shards.py"),
    "tokens/tokenizer.py",
)
_BATCH_CHARACTERS, _BATCH_DOCUMENTS = 2**19, 1024
LEAST_BYTES = 2**22
"""The least source bytes in a shard, since each shard starts with an empty cache of words."""


def token_shelf(source: Source, tokenizer: Tokenizer, home: Location | None) -> Shelf:
    library, code = importlib.metadata.version("tokenizers"), code_digest(*_DECIDING_CODE)
    inputs = [source.column, source.columns, source.text_unit, tokenizer.sha256, library, code]
    return Shelf(folder_in(home, "tokens", digest(inputs)[:32]))


def token_recipe(source: Source, tokenizer: Tokenizer, home: Location | None) -> Recipe:
    return Recipe(
        f"{__name__}:{TokenMaker.__name__}",
        {"source": source.to_dict(), "files": tokenizer.to_dict()},
        token_shelf(source, tokenizer, home),
        f"Tokenizing {source.path}",
        LEAST_BYTES,
    )


class TokenMaker:
    def __init__(self, source: SettingsJson, files: Mapping[str, Any]) -> None:
        self._source = Source.from_dict(source)
        tokenizer = Tokenizer.from_dict(files)
        self._path, self._encoder = tokenizer.path, Encoder(tokenizer)
        self._unknown = unknown = tokenizer.unknown_id
        self._unknown_bytes = self._encoder.as_bytes([unknown or 0])
        self._unknown_text = tokenizer.special_tokens.get("unk", "")

    def write(self, parts: Sequence[Part], folder: Path) -> list[PartFacts]:
        self._encoder.forget()
        facts, first_document, first_token = [], 0, 0
        with (folder / "tokens").open("wb") as ids, (folder / "index").open("wb") as index:
            for part in parts:
                counts = self._write_part(part, ids, index)
                facts.append(
                    counts | {"first_document": first_document, "first_token": first_token}
                )
                first_document += counts["documents"]
                first_token += counts["tokens"]
        return facts

    def _write_part(self, part: Part, tokens: IO[bytes], index: IO[bytes]) -> PartFacts:
        documents = count = blank = 0
        for batch in _batches(read_documents(part, self._source)):
            for (line, text), ids in zip(batch, self._encode(batch, part), strict=True):
                length = len(ids) // len(self._unknown_bytes)
                if length < 2 or not text or text.isspace():
                    blank += 1
                    continue
                numbers = array.array("q", [length, line, self._count_unknown(text, ids)])
                index.write(numbers.tobytes() + hashlib.sha256(ids).digest()[:8])
                tokens.write(ids)
                documents, count = documents + 1, count + length
        return {"documents": documents, "tokens": count, "blank": blank}

    def _count_unknown(self, text: str, ids: bytes) -> int:
        if self._unknown is None or self._unknown_bytes not in ids:
            return 0
        count = array.array(self._encoder.code, ids).count(self._unknown)
        # Where a text spells out the unknown token, the tokenizer has not failed.
        return max(0, count - text.count(self._unknown_text))

    def _encode(self, batch: list[tuple[int, str]], part: Part) -> list[bytes]:
        try:
            return self._encoder.encode([text for _, text in batch])
        except PinfoldError:
            raise
        except Exception as error:  # The library raises plain Exception, and names no text.
            if len(batch) > 1:
                return [ids for document in batch for ids in self._encode([document], part)]
            raise InputError(
                f"{part.place(batch[0][0])}: the tokenizer {self._path} cannot encode this "
                f"({describe_error(error)}). Is it the right one for this data?"
            ) from error


def _batches(documents: Iterator[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    batch, characters = [], 0
    for document in documents:
        batch.append(document)
        characters += len(document[1])
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_DOCUMENTS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch

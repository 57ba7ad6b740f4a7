"""Removing the documents that quote an evaluation set, with datatrove's n-gram filter."""

import functools
import tempfile
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path

import numpy as np
from datatrove.data import Document
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
from datatrove.utils.text import ngrams, simplify_text

from pinfold.data.fields import texts_in
from pinfold.data.files import files_of
from pinfold.data.parts import Part
from pinfold.data.readers import Row, read_rows, text_in
from pinfold.data.records import IN_A_HEADER
from pinfold.data.writing import SAMPLE_CHARACTERS, SAMPLE_ROWS, Removals
from pinfold.spec.data import Source
from pinfold.spec.errors import InputError
from pinfold.work.corpus.words import HASHING, NORMALIZING, Words

_FEWEST_WORDS = 5
"""A shorter text turns up in documents by chance."""


def decontaminate(
    rows: Iterator[Row], column: str, against: Mapping[str, Source], words: int
) -> Generator[Row, None, Removals]:
    check, short_texts, too_short = _filter(tuple(against.items()), words)
    names = dict(enumerate(against))
    found = Removals({"removed": 0} | {f"removed/{name}": 0 for name in against}, too_short)
    for row in rows:
        document = Document(text_in(row, column), "")
        if check.filter(document) is not True:
            name = names[int(document.metadata["contaminated_task"])]
            shared = document.metadata["contaminated_ngram"]
        elif whole := short_texts.find_in(document.text):
            name, shared = whole
        else:
            yield row
            continue
        found.counts["removed"] += 1
        found.counts[f"removed/{name}"] += 1
        if len(found.sample) < SAMPLE_ROWS:
            text = document.text[:SAMPLE_CHARACTERS]
            found.sample.append({"set": name, "shares": shared, "text": text})
    return found


class _ShortTexts:
    """Texts of an evaluation set with fewer words than an n-gram, which are looked for whole."""

    def __init__(self) -> None:
        self._by_start: dict[tuple[str, ...], list[tuple[str, list[str]]]] = {}

    def add(self, name: str, words: list[str]) -> None:
        self._by_start.setdefault(tuple(words[:_FEWEST_WORDS]), []).append((name, words))

    def find_in(self, text: str) -> tuple[str, str] | None:
        """Return the set and the words of the first that a text holds."""
        words = _words(text) if self._by_start else []
        for at, start in enumerate(ngrams(words, _FEWEST_WORDS)):
            for name, wanted in self._by_start.get(tuple(start), ()):
                if words[at : at + len(wanted)] == wanted:
                    return name, " ".join(wanted)
        return None


@functools.cache
def _filter(
    against: tuple[tuple[str, Source], ...], words: int
) -> tuple[NGramsDecontFilter, _ShortTexts, dict[str, int]]:
    """With how many rows of each set are too short to be found.

    The index is written here, since datatrove's own indexer needs lighteval.
    """
    config = NGramsDecontConfig(words, norm_config=NORMALIZING, hash_config=HASHING)
    short_texts, too_short = _ShortTexts(), {}
    with tempfile.TemporaryDirectory(prefix="pinfold-") as folder:
        check = NGramsDecontFilter(folder, config, language=Words())
        for number, (name, source) in enumerate(against):
            hashes, short = set[int](), 0
            for row in _rows_of(source):
                texts = list(map(_words, _texts(row)))
                hashes.update(check.hash_func(" ".join(r)) for t in texts for r in ngrams(t, words))
                for text in (text for text in texts if _FEWEST_WORDS <= len(text) < words):
                    short_texts.add(name, text)
                short += len(texts[0]) < min(words, _FEWEST_WORDS)
            if not hashes:
                raise InputError(f"no row of against.{name} has {words} words. Lower words.")
            too_short[f"too_short/{name}"] = short
            index = np.array(sorted(hashes), HASHING.np_descr)
            index.tofile(Path(folder, f"{number}.index.hashes"))
        check.load_index_hashes()
    return check, short_texts, too_short


def _rows_of(source: Source) -> Iterator[Row]:
    names = [source.column.lower(), *IN_A_HEADER]
    return (row for file in files_of(source) for _, row in read_rows(Part(file), source, names))


def _texts(row: Row) -> Iterator[str]:
    """All of it in order, and its first text before each other, as a question before a choice."""
    texts = list(texts_in(row))
    yield " ".join(texts)
    yield from (f"{texts[0]} {text}" for text in texts[1:])


def _words(text: str) -> list[str]:
    return Words().word_tokenize(simplify_text(text, NORMALIZING))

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


def decontaminate(
    rows: Iterator[Row], column: str, against: Mapping[str, Source], words: int
) -> Generator[Row, None, Removals]:
    check, too_short = _filter(tuple(against.items()), words)
    names = dict(enumerate(against))
    found = Removals({"removed": 0} | {f"removed/{name}": 0 for name in against}, too_short)
    for row in rows:
        document = Document(text_in(row, column), "")
        if check.filter(document) is True:
            yield row
            continue
        name = names[int(document.metadata["contaminated_task"])]
        found.counts["removed"] += 1
        found.counts[f"removed/{name}"] += 1
        if len(found.sample) < SAMPLE_ROWS:
            shared, text = document.metadata["contaminated_ngram"], document.text
            found.sample.append({"set": name, "shares": shared, "text": text[:SAMPLE_CHARACTERS]})
    return found


@functools.cache
def _filter(
    against: tuple[tuple[str, Source], ...], words: int
) -> tuple[NGramsDecontFilter, dict[str, int]]:
    """With how many rows of each set are too short to be found.

    The index is written here, since datatrove's own indexer needs lighteval.
    """
    config = NGramsDecontConfig(words, norm_config=NORMALIZING, hash_config=HASHING)
    too_short = {}
    with tempfile.TemporaryDirectory(prefix="pinfold-") as folder:
        check = NGramsDecontFilter(folder, config, language=Words())
        for number, (name, source) in enumerate(against):
            hashes, short = set[int](), 0
            for row in _rows_of(source):
                runs = [run for text in _texts(row) for run in ngrams(_words(text), words)]
                hashes.update(check.hash_func(" ".join(run)) for run in runs)
                short += not runs
            if not hashes:
                raise InputError(f"no row of against.{name} has {words} words. Lower words.")
            too_short[f"too_short/{name}"] = short
            index = np.array(sorted(hashes), HASHING.np_descr)
            index.tofile(Path(folder, f"{number}.index.hashes"))
        check.load_index_hashes()
    return check, too_short


def _rows_of(source: Source) -> Iterator[Row]:
    names = [source.column.lower(), *IN_A_HEADER]
    return (row for file in files_of(source) for _, row in read_rows(Part(file), source, names))


def _texts(row: Row) -> Iterator[str]:
    """All of it in order, and its first text before each other, as a question before a choice."""
    texts = list(texts_in(row))
    yield " ".join(texts)
    yield from (f"{texts[0]} {text}" for text in texts[2:])


def _words(text: str) -> list[str]:
    return Words().word_tokenize(simplify_text(text, NORMALIZING))

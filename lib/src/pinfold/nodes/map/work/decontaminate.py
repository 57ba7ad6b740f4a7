"""Removing the documents that quote an evaluation set, by the hashes of runs of words."""

import collections
import functools
import string
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pinfold.data.formats.fields import importance, texts_in
from pinfold.data.formats.readers import Row, text_in
from pinfold.data.formats.records import RowRecord, read_records
from pinfold.data.formats.set_rows import ROLE_KEYS
from pinfold.data.formats.writing import SAMPLE_CHARACTERS, SAMPLE_ROWS, Removals
from pinfold.data.sets.asking import QUESTIONS
from pinfold.nodes.map.work.words import WORD, Words, in_batches
from pinfold.spec.errors import InputError
from pinfold.spec.sources import Source

_FEWEST_WORDS = 5
"""The fewest words of a text that is searched for. Shorter ones turn up in documents by chance."""
_LONGEST_RUN_CHARACTERS = 2000
_ANSWER_LETTERS = frozenset(string.ascii_uppercase)
_ASKING_FIELDS = (*QUESTIONS, "prompt", "ctx", "goal", "sentence", "input", "text")


def decontaminate(
    rows: Iterator[Row], column: str, against: Mapping[str, Source], words: int
) -> Generator[Row, None, Removals]:
    index = _index_of(tuple(against.items()), words)
    counts = {"removed": 0} | {f"removed/{name}": 0 for name in against}
    removals = Removals(counts, index.too_short)
    for batch in in_batches(((row, text_in(row, column)) for row in rows), lambda pair: pair[1]):
        quotes = index.quotes_in(Words([text for _, text in batch]))
        for number, (row, text) in enumerate(batch):
            if number not in quotes:
                yield row
                continue
            name, shared = quotes[number]
            counts["removed"] += 1
            counts[f"removed/{name}"] += 1
            if len(removals.sample) < SAMPLE_ROWS:
                shown = {"shares": shared[:SAMPLE_CHARACTERS], "text": text[:SAMPLE_CHARACTERS]}
                removals.sample.append({"set": name, **shown})
    return removals


class _ShortText(NamedTuple):
    """A text with too few words for a run, which is looked for whole."""

    opening: int
    """The hash of the text's first few words, which tells where a document may quote it."""
    length: int
    whole: int


class _RowTexts(NamedTuple):
    whole: str
    """The texts of all the row's fields, joined in order."""
    content: int
    """A hash of the row's content, shared by rows that differ only in an id or another label."""
    questions: list[str]
    answered: list[str]
    """The end of the row's question followed by a choice or reply, for each of those."""


class _Index:
    def __init__(self, against: Mapping[str, Source], words: int) -> None:
        self._words = words
        self._runs: dict[str, Any] = {}
        """Maps each set to the sorted hashes of its runs of words."""
        self._lengths: dict[int, set[int]] = collections.defaultdict(set)
        """Maps the opening of short texts to their numbers of words."""
        self._short: dict[int, str] = {}
        """Maps the hash of each short text to its set."""
        self.too_short: dict[str, int] = {}
        """Maps a metric's name to the number of a set's rows that are too short to be found."""
        for name, source in against.items():
            self._add(name, read_records(source, "", has_plain_text=True))
        self._openings = np.array(sorted(self._lengths), np.uint64)

    def _add(self, name: str, records: Iterable[RowRecord]) -> None:
        runs, rows, findable = [np.zeros(0, np.uint64)], 0, 0
        short_texts: list[_ShortText] = []
        questions: dict[_ShortText, set[int]] = collections.defaultdict(set)
        for batch in in_batches(map(_texts_of, records), lambda row: row.whole):
            wholes = Words([row.whole for row in batch])
            rows += len(batch)
            least = WORD * min(self._words, _FEWEST_WORDS)
            findable += int((np.diff(wholes.weights[wholes.firsts]) >= least).sum())
            longer = (text for row in batch for text in (row.whole, *row.answered))
            for texts in in_batches(longer, str):
                runs.append(_runs_in(words := Words(texts), self._words)[1])
                short_texts += self._short_texts_in(words).values()
            asked = [(question, row.content) for row in batch for question in row.questions]
            for number, text in self._short_texts_in(Words([q for q, _ in asked])).items():
                questions[text].add(asked[number][1])
        if not findable:
            raise InputError(
                f"no row of against.{name} has {min(self._words, _FEWEST_WORDS)} words, so none "
                "can be told from chance. Check the file, or lower words."
            )
        # A question that several rows share, such as "Which of these is true?", is no quote.
        short_texts += (text for text, contents in questions.items() if len(contents) == 1)
        for text in short_texts:
            self._lengths[text.opening].add(text.length)
            self._short.setdefault(text.whole, name)
        self._runs[name] = np.unique(np.concatenate(runs))
        self.too_short[f"too_short/{name}"] = rows - findable

    def _short_texts_in(self, words: Words) -> dict[int, _ShortText]:
        weights = np.diff(words.weights[words.firsts])
        texts = np.flatnonzero((weights >= WORD * _FEWEST_WORDS) & (weights < WORD * self._words))
        first, after = words.firsts[texts], words.firsts[texts + 1]
        opening_ends = words.ends[words.after_run(_FEWEST_WORDS)[first] - 1]
        openings = words.hashes(words.starts[first], opening_ends).tolist()
        wholes = words.hashes(words.starts[first], words.ends[after - 1]).tolist()
        short_texts = map(_ShortText, openings, (after - first).tolist(), wholes)
        return dict(zip(texts.tolist(), short_texts, strict=True))

    def quotes_in(self, words: Words) -> dict[int, tuple[str, str]]:
        """Map the number of each text that quotes a set to that set, and to the words it shares."""
        quotes: dict[int, tuple[str, str]] = {}

        def note(name: str, first: int, after: int) -> None:
            shared = words.text_between(words.starts[first], words.ends[after - 1])
            quotes.setdefault(int(words.owners[first]), (name, shared))

        (firsts, hashes), after_run = _runs_in(words, self._words), words.after_run(self._words)
        for name, runs in self._runs.items():
            quoting = firsts[_is_in(hashes, runs)]
            for first in quoting[np.unique(words.owners[quoting], return_index=True)[1]]:
                note(name, first, after_run[first])
        firsts, hashes = _runs_in(words, _FEWEST_WORDS)
        is_opening = _is_in(hashes, self._openings)
        for first, opening in zip(firsts[is_opening], hashes[is_opening].tolist(), strict=True):
            afters = first + np.array(sorted(self._lengths[opening]))
            afters = afters[afters <= words.firsts[words.owners[first] + 1]]
            wholes = words.hashes(np.full(len(afters), words.starts[first]), words.ends[afters - 1])
            for after, whole in zip(afters, wholes.tolist(), strict=True):
                if whole in self._short:
                    note(self._short[whole], first, after)
        return quotes


@functools.cache
def _index_of(sets: tuple[tuple[str, Source], ...], words: int) -> _Index:
    """Index the named sets once in each process."""
    return _Index(dict(sets), words)


def _texts_of(record: RowRecord) -> _RowTexts:
    fields = record.fields
    content = {name: value for name, value in fields.items() if importance(name, value) != "label"}
    texts = list(texts_in(content))
    turns = (turn for value in fields.values() if isinstance(value, list) for turn in value)
    questions = [text for turn in turns if _is_a_users(turn) for text in texts_in(turn)]
    if not questions:
        asking = (record.first(_ASKING_FIELDS), fields.get("input"))
        questions = [text for value in asking for text in list(texts_in(value))[:1]] or texts[:1]
    # Only a question's end can be in a run that reaches into a choice.
    ending = "".join(questions[:1])[-_LONGEST_RUN_CHARACTERS:]
    choices = (text for text in texts if text not in _ANSWER_LETTERS and text not in questions[:1])
    answered = [f"{ending} {choice}" for choice in choices]
    return _RowTexts(" ".join(texts_in(fields)), hash(tuple(texts)), questions, answered)


def _is_a_users(turn: object) -> bool:
    return isinstance(turn, dict) and any(turn.get(key) in ("user", "human") for key in ROLE_KEYS)


def _runs_in(words: Words, size: int) -> tuple[Any, Any]:
    """Return the first word and the hash of each run of this many words within a text."""
    after = words.after_run(size)
    firsts = np.flatnonzero(after <= words.firsts[words.owners + 1])
    return firsts, words.hashes(words.starts[firsts], words.ends[after[firsts] - 1])


def _is_in(hashes: Any, known: Any) -> Any:
    if not len(known):
        return np.zeros(len(hashes), bool)
    return known.take(known.searchsorted(hashes), mode="clip") == hashes

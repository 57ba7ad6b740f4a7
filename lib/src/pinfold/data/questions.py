"""Tokenized questions, each with options to score. A preference pair is one with two options."""

import array
import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfold.data.blocks import ArrayFile
from pinfold.data.cached import build_once
from pinfold.data.tokenizer import Tokenizer
from pinfold.store.documents import Document
from pinfold.store.location import Location

_COLUMNS = ("start", "tokens", "options", "answer", "row", "fingerprint", "prompt")
_MOST_LOSSES, _MOST_DROPPED_ROWS = 50, 5


@dataclass(frozen=True)
class Option:
    tokens: NDArray[np.int32]
    """The prompt's and its own."""
    scored: NDArray[np.bool_]
    """Which of them count in its log-probability. The first never does."""


@dataclass(frozen=True)
class Question:
    options: Sequence[Option]
    answer: int = 0
    losses: Collection[str] = ()
    """What of its row is not in these tokens, though the row is kept."""


@dataclass(frozen=True, eq=False)
class Questions:
    """`tokens` holds each question's option lengths, then its ids; a scored id is stored as ~id."""

    folder: Location
    numbers: NDArray[np.int64]
    """Those of the folder's questions that this split has."""
    counts: dict[str, int]
    """What became of the file's rows: `kept` and all the others add up to `read`."""
    losses: dict[str, int]
    """How many of the file's kept rows had each."""
    dropped_rows: dict[str, list[int]]
    """By why, the numbers of the first few, counted from 1."""

    @property
    def rows(self) -> int:
        return len(self.numbers)

    @property
    def folders(self) -> list[Location]:
        return [self.folder]

    def column(self, name: str) -> Any:
        width, rows = len(_COLUMNS), int(self.numbers.max(initial=-1)) + 1
        index = ArrayFile(self.folder / "index", "<i8").read(0, rows * width)
        return index[self.numbers * width + _COLUMNS.index(name)]

    def only(self, which: Any, why: str) -> "Questions":
        """A part of them. The rest are counted under `why`."""
        numbers = self.numbers[which]
        counts = self.counts | {"kept": len(numbers), why: self.rows - len(numbers)}
        return dataclasses.replace(self, numbers=numbers, counts=counts)

    def read(self, rows: Iterable[int]) -> list[Question]:
        questions = []
        index = ArrayFile(self.folder / "index", "<i8")
        ids = ArrayFile(self.folder / "tokens", "<i4")
        for row in rows:
            entry = index.read(int(self.numbers[row]) * len(_COLUMNS), 4)
            start, tokens, options, answer = entry.tolist()
            stored = ids.read(start, options + tokens)
            parts = np.split(stored[options:], np.cumsum(stored[: options - 1]))
            found = [Option(np.where(part < 0, ~part, part), part < 0) for part in parts]
            questions.append(Question(found, answer))
        return questions

    def describe(self) -> Document:
        return self.counts | {"tokens": int(self.column("tokens").sum()), "losses": self.losses}


def store_questions(inputs: object, make: Callable[[], Iterator[Question | str]]) -> Questions:
    """`make` yields, for each row of a file, its question or the reason that it is dropped."""

    def build(folder: Path) -> Document:
        counts, start = Counter({"read": 0, "kept": 0}), 0
        losses: Counter[str] = Counter()
        dropped: dict[str, list[int]] = {}
        with (folder / "index").open("wb") as index, (folder / "tokens").open("wb") as ids:
            for row, question in enumerate(make(), 1):
                counts.update(["read", question if isinstance(question, str) else "kept"])
                if isinstance(question, str):
                    dropped[question] = [*dropped.get(question, ()), row][:_MOST_DROPPED_ROWS]
                    continue
                losses.update(set(question.losses))
                parts = [np.where(o.scored, ~o.tokens, o.tokens) for o in question.options]
                stored = np.concatenate([list(map(len, parts)), *parts]).astype("<i4")
                first = question.options[0]
                prompt = first.tokens[: np.argmax(first.scored)]
                entry = [start, len(stored) - len(parts), len(parts), question.answer, row]
                index.write(array.array("q", entry).tobytes() + _hash(stored) + _hash(prompt))
                ids.write(stored.tobytes())
                start += len(stored)
        named = dict(sorted(losses.items())[:_MOST_LOSSES])
        return {"counts": dict(counts), "losses": named, "dropped_rows": dropped}

    folder, summary = build_once("questions", inputs, build)
    return Questions(folder, np.arange(summary["counts"]["kept"]), **summary)


def wins(scores: Any, answer: int) -> int:
    """1 or 0. A choice wins only with a strictly higher score than every other."""
    return int(scores[answer] > np.delete(scores, answer).max())


def count_unknown(options: Sequence[Option], tokenizer: Tokenizer) -> int:
    unknown = tokenizer.special_id("unk")
    if unknown in (None, tokenizer.eos_id, tokenizer.special_id("bos")):
        return 0
    return sum(int((option.tokens == unknown).sum()) for option in options)


def unknown_tokens(options: Sequence[Option], tokenizer: Tokenizer) -> list[str]:
    """A note, if there are any."""
    return ["the tokenizer does not know some text"] if count_unknown(options, tokenizer) else []


def _hash(numbers: NDArray[np.int32]) -> bytes:
    return hashlib.blake2b(numbers.tobytes(), digest_size=8).digest()

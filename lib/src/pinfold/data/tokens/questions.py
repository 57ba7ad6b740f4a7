"""Tokenized questions, each with options to score. A preference pair is one with two options."""

import array
import dataclasses
import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from pinfold.data.shards.blocks import ArrayFile
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.store.location import Location
from pinfold.store.records import SplitCounts

COLUMNS = ("start", "tokens", "options", "answer", "row", "fingerprint", "prompt")
_MOST_LOSSES, _MOST_DROPPED_ROWS = 50, 5


@dataclass(frozen=True)
class Option:
    tokens: NDArray[np.int32]
    """The prompt's tokens, followed by the option's."""
    scored: NDArray[np.bool_]
    """Which tokens count in the option's log-probability. The first never does."""


@dataclass(frozen=True)
class Question:
    options: Sequence[Option]
    answer: int = 0
    losses: Collection[str] = ()
    """Notes on what the row has that these tokens lack, though the row is kept."""
    unknown_tokens: int = 0

    @property
    def notes(self) -> set[str]:
        unknown = ["the tokenizer does not know some text"] if self.unknown_tokens else []
        return {*self.losses, *unknown}


class TallyJson(TypedDict):
    """A `Tally` as the cache stores it. `Questions` describes the fields."""

    counts: dict[str, int]
    losses: dict[str, int]
    dropped_rows: dict[str, list[int]]
    unknown_tokens: int


@dataclass(frozen=True, eq=False)
class Questions:
    """A split's tokenized questions, read from a folder of the cache.

    The file `tokens` holds each question's option lengths, then its ids. A scored id is stored as
    ~id.
    """

    folder: Location
    numbers: NDArray[np.int64]
    """The numbers of the folder's questions that this split has."""
    counts: dict[str, int]
    """What became of the file's rows: `kept` and all the others add up to `read`."""
    losses: dict[str, int]
    """The number of kept rows that each note is about."""
    dropped_rows: dict[str, list[int]]
    """The first few rows, counted from 1, that were dropped for each reason."""
    unknown_tokens: int

    @classmethod
    def at(cls, folder: Location, tally: TallyJson) -> "Questions":
        return cls(folder, np.arange(tally["counts"]["kept"]), **tally)

    @property
    def rows(self) -> int:
        return len(self.numbers)

    @property
    def folders(self) -> list[Location]:
        return [self.folder]

    def column(self, name: str) -> Any:
        width, rows = len(COLUMNS), int(self.numbers.max(initial=-1)) + 1
        index = ArrayFile(self.folder / "index", "<i8").read(0, rows * width)
        return index[self.numbers * width + COLUMNS.index(name)]

    def only(self, which: Any, why: str) -> "Questions":
        """Return some of these questions. The rest are counted under `why`."""
        numbers = self.numbers[which]
        counts = self.counts | {"kept": len(numbers), why: self.rows - len(numbers)}
        return dataclasses.replace(self, numbers=numbers, counts=counts)

    def read(self, rows: Iterable[int]) -> list[Question]:
        questions = []
        index = ArrayFile(self.folder / "index", "<i8")
        ids = ArrayFile(self.folder / "tokens", "<i4")
        for row in rows:
            entry = index.read(int(self.numbers[row]) * len(COLUMNS), 4)
            start, tokens, options, answer = entry.tolist()
            stored = ids.read(start, options + tokens)
            parts = np.split(stored[options:], np.cumsum(stored[: options - 1]))
            decoded = [Option(np.where(part < 0, ~part, part), part < 0) for part in parts]
            questions.append(Question(decoded, answer))
        return questions

    def describe(self) -> SplitCounts:
        return self.counts | {"tokens": int(self.column("tokens").sum()), "losses": self.losses}


class Tally:
    """What became of a file's rows, which `Questions` reports."""

    def __init__(self) -> None:
        self.counts = Counter({"read": 0, "kept": 0})
        self.losses: Counter[str] = Counter()
        self.dropped_rows: dict[str, list[int]] = {}
        self.unknown_tokens = 0

    def note_dropped(self, why: str, rows: list[int]) -> None:
        self.dropped_rows[why] = [*self.dropped_rows.get(why, ()), *rows][:_MOST_DROPPED_ROWS]

    def extend(self, later: TallyJson) -> None:
        """Add the tally of the rows that follow these."""
        for why, rows in later["dropped_rows"].items():
            self.note_dropped(why, [self.counts["read"] + row for row in rows])
        self.counts.update(later["counts"])
        self.losses.update(later["losses"])
        self.unknown_tokens += later["unknown_tokens"]

    def to_dict(self) -> TallyJson:
        return {
            "counts": dict(self.counts),
            "losses": dict(sorted(self.losses.items())[:_MOST_LOSSES]),
            "dropped_rows": self.dropped_rows,
            "unknown_tokens": self.unknown_tokens,
        }


class QuestionWriter:
    """A writer of the `index` and `tokens` files that `Questions` reads."""

    def __init__(self, index: IO[bytes], tokens: IO[bytes]) -> None:
        self.tally, self._index, self._tokens, self._start = Tally(), index, tokens, 0

    def add(self, question: Question | str) -> None:
        """Take a row's question, or the reason that the row is dropped."""
        tally = self.tally
        tally.counts["read"] += 1
        if isinstance(question, str):
            tally.counts[question] += 1
            tally.note_dropped(question, [tally.counts["read"]])
            return
        tally.counts["kept"] += 1
        tally.unknown_tokens += question.unknown_tokens
        if notes := question.notes:
            tally.losses.update(notes)
        parts = [np.where(o.scored, ~o.tokens, o.tokens).tobytes() for o in question.options]
        lengths = array.array("i", [len(option.tokens) for option in question.options])
        stored, first = b"".join([lengths, *parts]), question.options[0]
        entry = [self._start, sum(lengths), len(parts), question.answer, tally.counts["read"]]
        prompt = first.tokens[: first.scored.argmax()].tobytes()
        self._index.write(array.array("q", entry).tobytes() + _hash(stored) + _hash(prompt))
        self._tokens.write(stored)
        self._start += len(stored) // lengths.itemsize


def wins(scores: Any, answer: int) -> int:
    """Return 1 if the right choice scores strictly higher than every other, or else 0."""
    return int(scores[answer] > np.delete(scores, answer).max())


def count_unknown(options: Sequence[Option], tokenizer: Tokenizer) -> int:
    if (unknown := tokenizer.unknown_id) is None:
        return 0
    return sum(int(np.count_nonzero(option.tokens == unknown)) for option in options)


def _hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()

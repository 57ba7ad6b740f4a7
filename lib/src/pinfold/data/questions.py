"""Tokenized questions, each with options to score. A preference pair is one with two options."""

import array
import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfold.data.cached import build_once, read_array
from pinfold.store.documents import Document

_COLUMNS = ("start", "tokens", "options", "answer", "row", "fingerprint", "prompt")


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


@dataclass(frozen=True, eq=False)
class Questions:
    """`tokens` holds each question's option lengths, then its ids; a scored id is stored as ~id."""

    folder: Path
    numbers: NDArray[np.int64]
    """Those of the folder's questions that this split has."""
    counts: dict[str, int]
    """What became of the file's rows: `kept` and all the others add up to `read`."""

    @property
    def rows(self) -> int:
        return len(self.numbers)

    @property
    def folders(self) -> list[Path]:
        return [self.folder]

    def column(self, name: str) -> Any:
        index = np.fromfile(self.folder / "index", "<i8").reshape(-1, len(_COLUMNS))
        return index[self.numbers, _COLUMNS.index(name)]

    def only(self, which: Any, why: str) -> "Questions":
        """A part of them. The rest are counted under `why`."""
        numbers = self.numbers[which]
        counts = self.counts | {"kept": len(numbers), why: self.rows - len(numbers)}
        return dataclasses.replace(self, numbers=numbers, counts=counts)

    def read(self, rows: Iterable[int]) -> list[Question]:
        questions = []
        with (
            (self.folder / "index").open("rb") as index,
            (self.folder / "tokens").open("rb") as ids,
        ):
            for row in rows:
                entry = read_array(index, "<i8", int(self.numbers[row]) * len(_COLUMNS), 4)
                start, tokens, options, answer = entry.tolist()
                stored = read_array(ids, "<i4", start, options + tokens)
                parts = np.split(stored[options:], np.cumsum(stored[: options - 1]))
                found = [Option(np.where(part < 0, ~part, part), part < 0) for part in parts]
                questions.append(Question(found, answer))
        return questions

    def describe(self) -> Document:
        return self.counts | {"tokens": int(self.column("tokens").sum())}


def store_questions(inputs: object, make: Callable[[], Iterator[Question | str]]) -> Questions:
    """`make` yields, for each row of a file, its question or the reason that it is dropped."""

    def build(folder: Path) -> Document:
        counts, start = Counter({"read": 0, "kept": 0}), 0
        with (folder / "index").open("wb") as index, (folder / "tokens").open("wb") as ids:
            for row, question in enumerate(make(), 1):
                counts.update(["read", question if isinstance(question, str) else "kept"])
                if isinstance(question, str):
                    continue
                parts = [np.where(o.scored, ~o.tokens, o.tokens) for o in question.options]
                stored = np.concatenate([list(map(len, parts)), *parts]).astype("<i4")
                first = question.options[0]
                prompt = first.tokens[: np.argmax(first.scored)]
                entry = [start, len(stored) - len(parts), len(parts), question.answer, row]
                index.write(array.array("q", entry).tobytes() + _hash(stored) + _hash(prompt))
                ids.write(stored.tobytes())
                start += len(stored)
        return dict(counts)

    folder, counts = build_once("questions", inputs, build)
    return Questions(folder, np.arange(counts["kept"]), counts)


def _hash(numbers: NDArray[np.int32]) -> bytes:
    return hashlib.blake2b(numbers.tobytes(), digest_size=8).digest()

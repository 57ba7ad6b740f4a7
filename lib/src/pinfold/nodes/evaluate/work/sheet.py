"""One set's results: a line for each row as it is scored, and at the end the means."""

import collections
import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import IO, Any, NotRequired

from pinfold.analysis.estimates import mean
from pinfold.data.formats.writing import as_line
from pinfold.data.tokens.questions import Option
from pinfold.guard.reports import GuardReport
from pinfold.spec.errors import PinfoldError
from pinfold.store.scores import Metric, SetSummary

_MOST_NOTES = 20


class SheetSummary(SetSummary):
    """A set's results, as the store's cache keeps them beside its rows."""

    metrics: dict[str, Metric]
    guard: NotRequired[GuardReport | None]


class Sheet:
    def __init__(self, file: IO[bytes]) -> None:
        self.rows = 0
        self.notes: collections.Counter[str] = collections.Counter()
        """The number of rows that each note applies to."""
        self.metrics: dict[str, Metric] = {}
        """The metrics that a scorer has computed itself, which replace the means."""
        self._file = file
        self._values: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
        self._weights: dict[str, str] = {}
        self._per_token: set[str] = set()
        self._tokens, self._numbers = hashlib.sha256(), hashlib.sha256()

    def declare(self, weights: Mapping[str, str] = {}, per_token: Iterable[str] = ()) -> None:
        """Name the field that weighs each metric's rows, and the metrics that are per token.

        Those depend on the tokenizer.
        """
        self._weights, self._per_token = dict(weights), set(per_token)

    def saw(self, options: Iterable[Option]) -> None:
        for option in options:
            self._tokens.update(option.tokens[option.scored].tobytes())

    def cut(self, row: int, length: int) -> None:
        """Note that a model read only the end of a row, so that it is not compared as if whole."""
        self._numbers.update(f"{row} cut to {length} ".encode())

    def add(self, row: int | str, scores: Mapping[str, float], **details: Any) -> None:
        for name, value in scores.items():
            if not math.isfinite(value):
                raise PinfoldError(f"Row {row} has {value} as its {name}. The model may be broken.")
            self._values[name].append((value, details.get(self._weights.get(name, ""), 1)))
        self._file.write(as_line({"row": row, "scores": dict(scores), **details}))
        self._numbers.update(f"{row} ".encode())
        self.rows += 1

    def summary(self) -> SheetSummary:
        means = {name: self._mean(name) for name in self._values}
        notes = dict(sorted(self.notes.items())[:_MOST_NOTES])
        return {"count": self.rows, "notes": notes, "metrics": self.metrics or means}

    def _mean(self, name: str) -> Metric:
        value, stderr, count = mean(self._values[name])
        return {
            "value": value,
            "stderr": stderr,
            "count": count,
            "is_mean": True,
            "weight": self._weights.get(name),
            # A model may leave out rows that another keeps, such as those past its context.
            "over": (self._tokens if name in self._per_token else self._numbers).hexdigest(),
        }

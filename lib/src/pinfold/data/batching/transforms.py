"""The experiment's own changes to each training row."""

import functools
import itertools
import random
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfold.data.batching.rows import PADDING_SEGMENT, Row
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError, brief
from pinfold.spec.loading import load_function

_STREAM = 0x726F77
"""A seed component that keeps these draws apart from the epochs' orders, which share the seed."""
_GLOBAL_GENERATORS = threading.Lock()


@dataclass
class TrainingRow:
    """The row that a transform changes, in place or by setting arrays of the same length."""

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]
    """How much predicting each token counts. A document's first token is never predicted."""
    segments: NDArray[np.int32]
    """Each token's document, or -1 for padding."""
    step: int
    tokenizer: Any
    """A `tokenizers.Tokenizer`."""

    def documents(self) -> list[slice]:
        edges = [0, *(np.flatnonzero(np.diff(self.segments)) + 1).tolist(), len(self.segments)]
        spans = itertools.pairwise(edges)
        return [slice(a, b) for a, b in spans if self.segments[a] != PADDING_SEGMENT]


class RowTransform:
    """The changes to each training row.

    They depend only on the row and its place in the run, so they need no saved state.
    """

    def __init__(self, run: Run, first: Callable[[TrainingRow, Any], object] | None = None) -> None:
        """Set up the transforms. `first` is the objective's, which runs before `data.transform`."""
        self._run, self._first = run, first

    @property
    def changes_rows(self) -> bool:
        return bool(self._first or self._run.data.transform)

    def __call__(self, row: Row, place: int) -> Row:
        run = self._run
        if not self.changes_rows:
            return row
        padded, step = run.train.count_padding, place // run.train.batch_size + 1
        weights = np.roll(row.loss_weights(padded), 1)
        changed = TrainingRow(row.tokens, weights, row.segments, step, self._backend)
        seed = [run.data.seed or 0, _STREAM, place]
        rng = np.random.default_rng(seed)
        for name, function in self._functions.items():
            # Without reseeding, a draw from a global generator would depend on where a run resumed.
            with _GLOBAL_GENERATORS:
                random.seed(str(seed))
                np.random.seed(zlib.crc32(str(seed).encode()))
                returned = function(changed, rng)
            if returned is not None and not isinstance(returned, TrainingRow):
                raise InputError(
                    f"{name} returned {brief(returned)}. Change the row, and return nothing."
                )
            if fault := self._fault_of(changed := returned or changed):
                raise InputError(f"{name} {fault}.")
        bare = Row(np.asarray(changed.tokens, np.int32), np.asarray(changed.segments, np.int32))
        counted = np.roll(np.asarray(changed.weights, np.float32), -1) * bare.targets(padded)
        return Row(bare.tokens, bare.segments, counted)

    def _fault_of(self, row: TrainingRow) -> str | None:
        """Make arrays of a changed row's fields, and return what is wrong with them."""
        length, size = self._run.train.seq_len, self._run.model.vocab_size
        for name in ("tokens", "weights", "segments"):
            setattr(row, name, values := np.asarray(getattr(row, name)))
            if values.shape != (length,):
                return f"gave {name} the shape {values.shape}. Keep it at {length}"
        if row.tokens.dtype.kind not in "iu" or row.tokens.min() < 0 or row.tokens.max() >= size:
            return f"gave a token that is not a whole number from 0 to {size - 1}"
        if not (np.isfinite(row.weights) & (row.weights >= 0)).all():
            return "gave a weight that is negative or not finite"
        documents = [row.segments[span.start] for span in row.documents()]
        if len(set(documents)) < len(documents):
            return "split a document. Keep each segment's tokens together"
        return None

    @functools.cached_property
    def _functions(self) -> dict[str, Callable[..., object]]:
        """The functions in order, each under the words by which an error names it."""
        run, functions = self._run, dict[str, Callable[..., object]]()
        if self._first:
            functions[f"The objective {run.get('objective.name')}"] = self._first
        if transform := run.data.transform:
            function = load_function(run.calls["data.transform"])
            functions[f"The transform {transform.function}"] = function
        return functions

    @functools.cached_property
    def _backend(self) -> Any:
        return Tokenizer.of(self._run.data).backend

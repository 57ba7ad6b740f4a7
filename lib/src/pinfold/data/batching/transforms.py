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
"""Keeps these draws apart from the epochs' orders, which have the same seed."""
_GLOBAL_GENERATORS = threading.Lock()


@dataclass
class TrainingRow:
    """What a transform gets. It changes the arrays in place, or sets others of the same length."""

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]
    """How much predicting each token counts. A document's first is never predicted."""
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
    """A function of the row and of its place in the run, so it needs no saved state."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __call__(self, row: Row, place: int) -> Row:
        run = self._run
        if not run.data.transform:
            return row
        padded, step = run.train.count_padding, place // run.train.batch_size + 1
        weights = np.roll(row.loss_weights(padded), 1)
        given = TrainingRow(row.tokens, weights, row.segments, step, self._backend)
        function, seed = self._function, [run.data.seed or 0, _STREAM, place]
        # Else a draw from a global generator would depend on where the run was resumed.
        with _GLOBAL_GENERATORS:
            random.seed(str(seed))
            np.random.seed(zlib.crc32(str(seed).encode()))
            returned = function(given, np.random.default_rng(seed))
        if returned is not None and not isinstance(returned, TrainingRow):
            raise self._error(f"returned {brief(returned)}. Change the row, and return nothing")
        changed = self._checked(returned or given)
        bare = Row(np.asarray(changed.tokens, np.int32), np.asarray(changed.segments, np.int32))
        counted = np.roll(np.asarray(changed.weights, np.float32), -1) * bare.targets(padded)
        return Row(bare.tokens, bare.segments, counted)

    def _checked(self, row: TrainingRow) -> TrainingRow:
        length, size = self._run.train.seq_len, self._run.model.vocab_size
        for name in ("tokens", "weights", "segments"):
            setattr(row, name, values := np.asarray(getattr(row, name)))
            if values.shape != (length,):
                raise self._error(f"gave {name} the shape {values.shape}. Keep it at {length}")
        if row.tokens.dtype.kind not in "iu" or row.tokens.min() < 0 or row.tokens.max() >= size:
            raise self._error(f"gave a token that is not a whole number from 0 to {size - 1}")
        if not (np.isfinite(row.weights) & (row.weights >= 0)).all():
            raise self._error("gave a weight that is negative or not finite")
        documents = [row.segments[span.start] for span in row.documents()]
        if len(set(documents)) < len(documents):
            raise self._error("split a document. Keep each segment's tokens together")
        return row

    def _error(self, what: str) -> InputError:
        return InputError(f"The transform {self._run.get('data.transform.function')} {what}.")

    @functools.cached_property
    def _function(self) -> Callable[..., object]:
        return load_function(self._run.calls["data.transform"])

    @functools.cached_property
    def _backend(self) -> Any:
        return Tokenizer.of(self._run.data).backend

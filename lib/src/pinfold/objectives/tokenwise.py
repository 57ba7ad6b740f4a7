"""Steps whose batches are made as the run goes, with a loss for each token: RL and distillation.

A `Procedure` decides what a step does. It knows no framework, and works through a `Learner`.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from pinfold.data.batching.prepare import Prepared
from pinfold.data.tokens.prompter import Prompter
from pinfold.data.tokens.questions import Option
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.arrays import Array, Ops
from pinfold.spec.sampling import Sampling
from pinfold.store.location import Location

WEIGHTS = "weights"
"""The column with each token's share of the step's loss.

It is worked out over the whole batch, so the loss does not depend on how the batch is split.
"""
CANDIDATES = "candidates"
"""An optional column of token ids, whose log-probabilities the loss gets beside the token's own."""


@dataclass(frozen=True)
class TokenBatch:
    """A step's sequences, and columns with a row for each scored token, in the same order."""

    sequences: Sequence[Option]
    columns: Mapping[str, Any]

    @functools.cached_property
    def lengths(self) -> Any:
        """The number of scored tokens in each sequence."""
        return np.array([sequence.scored.sum() for sequence in self.sequences], np.int64)

    def rows_of(self, numbers: Sequence[int]) -> Any:
        """Return the columns' rows that belong to these sequences."""
        ranges = (np.arange(self._ends[n] - self.lengths[n], self._ends[n]) for n in numbers)
        return np.concatenate([np.zeros(0, np.int64), *ranges])

    @functools.cached_property
    def _ends(self) -> Any:
        return self.lengths.cumsum()


@dataclass(frozen=True)
class Predictions:
    """The model's view of some whole sequences, in the engine's arrays, with a row per token."""

    log_probs: Array
    candidate_log_probs: Array | None
    columns: Mapping[str, Array]
    sample_mean: Callable[[Array], Array]
    """A function that gives each token the mean of some values over its own sequence."""
    ops: Ops


class Observed(NamedTuple):
    """What the model made of each scored token of a whole batch, as NumPy arrays."""

    log_probs: Any
    entropies: Any


class Request(NamedTuple):
    """A turn for the model to write. Its draws follow from the seed, its tokens and `episode`."""

    tokens: list[int]
    episode: int
    max_tokens: int
    follows_a_chat: bool


class Turn(NamedTuple):
    tokens: list[int]
    """The tokens that the model wrote, including the one that it stopped at."""
    log_probs: list[float]
    """The log-probability of each, at the temperature that it was drawn with."""
    text: str
    reply: str
    """The text after any reasoning."""
    is_cut: bool


Write = Callable[[Sequence[Request]], list[Turn]]


class Teacher(Protocol):
    """A model that each rank holds and runs by itself."""

    @property
    def rounding(self) -> object:
        """The hardware and the precision, which are part of the key of any cached result."""

    def log_probs(self, sequences: Sequence[Option]) -> Any:
        """Return the log-probability of each scored token."""

    def likeliest(self, sequences: Sequence[Option], count: int) -> tuple[Any, Any]:
        """Return the log-probabilities and the ids of the likeliest tokens in each one's place."""

    def close(self) -> None:
        """Free the model, until it is next needed."""


class Learner(Protocol):
    """An engine, as a procedure sees it. Every rank makes the same calls in the same order."""

    @property
    def rank(self) -> int: ...

    @property
    def ranks(self) -> int: ...

    @property
    def folder(self) -> Location | None:
        """The run's folder in its store."""

    @property
    def teacher(self) -> Teacher: ...

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's value."""

    def writing(
        self, prompter: Prompter, sampling: Sampling
    ) -> contextlib.AbstractContextManager[Write]:
        """Sample with the current weights. Within the block, each rank may write what it likes."""

    def log_probs_of(self, batch: TokenBatch, by_reference: bool) -> Any:
        """Score a batch's tokens with the model, or with the one that the run started with."""

    def add_gradient(self, batch: TokenBatch) -> Observed: ...

    def update(self, step: int) -> dict[str, float]:
        """Apply the gradient, and return `train/loss` and the optimizer's metrics."""


class Procedure(abc.ABC):
    temperature = 1.0
    """The number by which the logits are divided."""

    def __init__(self, run: Run, learner: Learner) -> None:
        self.run, self.learner = run, learner

    @abc.abstractmethod
    def take_step(self, step: int, data: Prepared) -> dict[str, float]:
        """Update the model once, and return the metrics."""

    @abc.abstractmethod
    def token_losses(self, predictions: Predictions) -> Array: ...

    def validate(self, data: Prepared) -> dict[str, float]:
        """Return the metrics of the validation data that the engine does not score as text."""
        return {}

    def saved(self) -> bytes | None:
        """Return what the next step needs of the earlier ones, for a checkpoint to keep."""
        return None

    def restore(self, saved: bytes) -> None:  # noqa: B027
        """Go on from what `saved` has returned."""

    def close(self) -> None:  # noqa: B027
        """End any process that the procedure has started."""

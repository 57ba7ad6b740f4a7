"""A text while it is being written: how its next token is chosen, and when it ends."""

import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from pinfold.data.chat.reasoning import CLOSING_TAGS, Written, cut_at_stop, holds_a_tag
from pinfold.data.tokens.decoding import Decode
from pinfold.spec.errors import PinfoldError
from pinfold.spec.sampling import Sampling

ROUNDING = 2e-5
"""The margin for rounding, relative to the largest logit.

A batch's other rows move a float32 logit by far less.
"""


class Generation:
    """A text that a model is writing. Its draws follow from the seed, its prompt and its `key`."""

    def __init__(
        self,
        prompt: Sequence[int],
        limit: int,
        sampling: Sampling,
        key: object,
        stop_ids: Collection[int],
        decode: Decode,
        awaited_tag: str | None = None,
    ) -> None:
        """Start a text. `decode` gives the text of the tokens that follow the prompt.

        `awaited_tag` closes any reasoning that the prompt has opened.
        """
        self.prompt, self.limit = list(prompt), limit
        self.written: list[int] = []
        self.has_stopped = False
        """Whether the model has ended the text itself, before the limit."""
        self._sampling, self._stop_ids, self._decode = sampling, stop_ids, decode
        self._awaited_tag, self._is_reasoning = awaited_tag, bool(awaited_tag)
        self._ends_of_reasoning = (*CLOSING_TAGS, *filter(holds_a_tag, sampling.stop))
        # A token has at least one byte, and the first one of a tail may lose its space.
        self._tail = max(len(text.encode()) + 1 for text in (*sampling.stop, *CLOSING_TAGS))
        named = json.dumps([sampling.seed, self.prompt, key]).encode()
        self._draws = np.random.default_rng(list(hashlib.sha256(named).digest()))

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.written) >= self.limit

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.written

    def read(self) -> Written:
        text = self._decode(self.written)
        return cut_at_stop(text, self._sampling.stop, self._awaited_tag)

    def extend(self, logits: Any, alone: Callable[[list[int]], Any] | None = None) -> None:
        """Choose the next token from these logits, and append it or stop.

        A batch can move the logits by rounding. In a close call, `alone` recomputes them unbatched.
        """
        noise = None
        if self._sampling.temperature:
            waits = self._draws.standard_exponential(len(logits), np.float32)
            noise = -np.log(np.maximum(waits, np.float32(1e-30)))
        margin = ROUNDING * float(np.abs(logits).max()) if alone else 0.0
        token, is_close = choose(logits, noise, self._sampling, margin)
        if is_close and alone:
            token, _ = choose(alone(self.tokens), noise, self._sampling)
        if token in self._stop_ids:
            self.has_stopped = True
            return
        self.written.append(token)
        if self._sampling.stop:
            self._look_for_stop()

    def _look_for_stop(self) -> None:
        """Decode the whole text only when its last few tokens hold something that may end it."""
        tail = self._decode(self.written[-self._tail :])
        wanted = self._ends_of_reasoning if self._is_reasoning else self._sampling.stop
        if any(text in tail for text in wanted):
            written = self.read()
            self.has_stopped, self._is_reasoning = written.has_stop, written.is_reasoning


def choose(logits: Any, noise: Any, sampling: Sampling, margin: float = 0.0) -> tuple[int, bool]:
    """Return the next token, and whether logits within `margin` of these could give another.

    The largest of the logits plus Gumbel noise is a draw from their softmax. Top-p then needs no
    sorting: a winner outside the nucleus takes every less likely token out of the race with it.
    """
    top = logits.max()
    if not np.isfinite(top):
        raise PinfoldError("The model's logits are not finite. Its training may have diverged.")
    scaled = (logits - top) / np.float32(sampling.temperature or 1)
    margin /= sampling.temperature or 1
    race, is_close = scaled if noise is None else scaled + noise, False
    winner = int(race.argmax())
    if sampling.top_p < 1:
        weights = np.exp(scaled)
        nucleus = sampling.top_p * weights.sum()
        while True:
            winning = scaled[winner]
            if margin:
                least = weights @ (scaled > winning + margin)
                most = weights @ (scaled > winning - margin) - weights[winner]
                is_close |= bool(least * (1 - margin) < nucleus <= most * (1 + margin))
            if weights @ (scaled > winning) < nucleus:
                break
            race[scaled <= winning] = -np.inf
            winner = int(race.argmax())
    return winner, is_close or bool(margin and np.count_nonzero(race > race[winner] - margin) > 1)

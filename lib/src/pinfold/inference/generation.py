"""A text while it is being written: its random draws, its tokens so far, and when it ends."""

import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from pinfold.data.chat.reasoning import CLOSING_TAGS, Written, cut_at_stop, holds_a_tag
from pinfold.data.tokens.decoding import Decode
from pinfold.inference.constraints import Constraint
from pinfold.spec.sampling import Sampling

StopReason = Literal["stop_token", "stop_text", "max_tokens", "context"]
Alternatives = list[tuple[int, float]]
"""The likeliest tokens at one step with their log-probabilities, the likeliest first."""
Process = Callable[[list[int], Any], Any]
"""A function from a text's tokens so far and the next token's logits to other logits."""
PROBABILITY_FIELDS = ("tokens", "log_probs", "top_log_probs", "stop_reason", "stop_log_prob")


class Chosen(NamedTuple):
    """One step's token. The other fields are None unless the settings ask for them."""

    token: int
    log_prob: float | None = None
    alternatives: Alternatives | None = None


@dataclass(frozen=True)
class Completion:
    text: str
    """The generated text, without the prompt and without what it stopped at."""
    tokens: list[int]
    """The generated tokens. They include those of a stop text, but not a stop token."""
    stopped: bool
    """Whether the text ended before `max_tokens` and before the end of the model's context."""
    stop_reason: StopReason
    reply: str
    """The text after any reasoning. It is empty if the reasoning did not end."""
    is_reasoning: bool
    """Whether the text ends inside reasoning."""
    log_probs: list[float] = field(default_factory=list)
    """Each token's log-probability before any temperature, top-p, constraint or `process`."""
    top_log_probs: list[Alternatives] = field(default_factory=list)
    stop_token: int | None = None
    stop_log_prob: float | None = None
    """The log-probability of the stop token, if the text ended at one."""

    def probabilities(self) -> dict[str, Any]:
        """Return the fields that a stored row has if log-probabilities were asked for."""
        return {name: getattr(self, name) for name in PROBABILITY_FIELDS}


class Generation:
    """A text that a model is writing. Its draws follow from the seed, its prompt and its index."""

    def __init__(
        self,
        prompt: Sequence[int],
        index: int,
        sampling: Sampling,
        stop_ids: Collection[int],
        decode: Decode,
        *,
        max_tokens: int,
        seq_len: int,
        follows_a_chat: bool = False,
        awaited_tag: str | None = None,
        process: Process | None = None,
        constraint: Constraint | None = None,
        tempers_log_probs: bool = False,
    ) -> None:
        """Start a text. `decode` gives the text of the tokens that follow the prompt.

        `awaited_tag` closes any reasoning that the prompt has opened. With `tempers_log_probs`,
        log-probabilities are taken at the sampling temperature.
        """
        self.tempers_log_probs = tempers_log_probs
        self.prompt, self.sampling, self.stop_ids = list(prompt), sampling, stop_ids
        self.process, self.constraint, self.follows_a_chat = process, constraint, follows_a_chat
        self.limit = min(max_tokens, seq_len - len(prompt))
        self.written: list[int] = []
        self.steps: list[Chosen] = []
        """What was chosen at each step, including a last stop token."""
        self._stop_reason: StopReason | None = None
        self._at_limit: StopReason = "max_tokens" if self.limit == max_tokens else "context"
        self._decode = decode
        self._awaited_tag, self._is_reasoning = awaited_tag, bool(awaited_tag)
        self._ends_of_reasoning = (*CLOSING_TAGS, *filter(holds_a_tag, sampling.stop))
        # A token has at least one byte, and the first one of a tail may lose its space.
        self._tail = max(len(text.encode()) + 1 for text in (*sampling.stop, *CLOSING_TAGS))
        named = json.dumps([sampling.seed, self.prompt, index]).encode()
        self.seed = int.from_bytes(hashlib.sha256(named).digest()[:16])
        """The 128 bits from which this text's draws follow."""

    @property
    def is_done(self) -> bool:
        return self._stop_reason is not None

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.written

    def noise(self, attempt: int, shape: tuple[int, ...]) -> Any:
        """Return Gumbel noise for one attempt at the next token, whatever was drawn before."""
        bits = np.random.Philox(key=self.seed, counter=[0, 0, attempt, len(self.written)])
        return np.random.Generator(bits).gumbel(size=shape)

    def append(self, chosen: Chosen) -> None:
        """Add the next token, or stop at it."""
        self.steps.append(chosen)
        if chosen.token in self.stop_ids:
            self._stop_reason = "stop_token"
            return
        self.written.append(chosen.token)
        if self.sampling.stop:
            self._look_for_stop()
        if not self.is_done and len(self.written) >= self.limit:
            self._stop_reason = self._at_limit

    def completion(self) -> Completion:
        written, steps = self._read(), self.steps[: len(self.written)]
        stop = self.steps[-1] if self._stop_reason == "stop_token" else None
        return Completion(
            text=written.text,
            tokens=self.written,
            stopped=self._stop_reason in ("stop_token", "stop_text"),
            stop_reason=self._stop_reason or self._at_limit,
            reply=written.reply,
            is_reasoning=written.is_reasoning,
            log_probs=[step.log_prob for step in steps if step.log_prob is not None],
            top_log_probs=[step.alternatives for step in steps if step.alternatives],
            stop_token=stop.token if stop else None,
            stop_log_prob=stop.log_prob if stop else None,
        )

    def _read(self) -> Written:
        return cut_at_stop(self._decode(self.written), self.sampling.stop, self._awaited_tag)

    def _look_for_stop(self) -> None:
        """Decode the whole text only when its last few tokens hold something that may end it."""
        tail = self._decode(self.written[-self._tail :])
        wanted = self._ends_of_reasoning if self._is_reasoning else self.sampling.stop
        if any(text in tail for text in wanted):
            written = self._read()
            self._is_reasoning = written.is_reasoning
            self._stop_reason = "stop_text" if written.has_stop else None

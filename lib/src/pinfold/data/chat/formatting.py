"""Turning a transcript into tokens with a model's chat template, and finding its replies."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfold.data.chat.frame import Frame
from pinfold.data.chat.template import Template
from pinfold.data.chat.tracing import Origin, PlainChats, Span, Trace
from pinfold.data.chat.turns import REASONING_FIELDS, Message
from pinfold.data.formats.fields import importance
from pinfold.data.tokens.placed_tokens import PlacingEncoder
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.spec.errors import InputError

_OWN_MARKUP = ("tool_calls", *REASONING_FIELDS)


class TooLongError(Exception):
    """A transcript has more tokens than were allowed. The message says how many."""


class LostError(InputError):
    """The template leaves out a field that matters to the chat's meaning."""

    def __init__(self, field: str, template: Template) -> None:
        super().__init__(f"The {template.label} leaves it out")
        self.field = field


@dataclass(frozen=True)
class Reply:
    """The position of one reply among a transcript's tokens."""

    prompt_end: int
    """The index just after the text of the previous turn."""
    text_start: int
    """Where the reply's own text starts, after any template text such as empty reasoning."""
    end: int


@dataclass(frozen=True)
class Transcript:
    tokens: NDArray[np.int32]
    scored: NDArray[np.bool_]
    replies: dict[int, Reply]
    """The replies, keyed by their number among the turns after the prompt."""
    losses: list[str]


class Chat:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None = None, name: str = "default"
    ) -> None:
        """Load the chat template. `name` picks one if the tokenizer has several."""
        self._tokenizer = tokenizer
        self.template = Template.choose(tokenizer, template, name)
        self.frame = Frame.of(self.template, tokenizer)
        ids = (self.frame.end_of_turn, *sorted(self.frame.closing_ids), tokenizer.eos_id)
        self._endings = [
            tokenizer.backend.id_to_token(token_id) for token_id in ids if token_id is not None
        ]
        self._plain = PlainChats(self.template)

    @functools.cached_property
    def encoder(self) -> PlacingEncoder:
        return PlacingEncoder(self._tokenizer)

    def without_ending(self, reply: str) -> str:
        """Strip end-of-turn tokens from the end of a reply.

        Some data sets close their replies themselves, and the template would do so again.
        """
        while ending := next(filter(reply.rstrip().endswith, self._endings), None):
            reply = reply.rstrip().removesuffix(ending)
        return reply

    def encode(
        self,
        prompt: Sequence[Message],
        rest: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        most_tokens: int | None = None,
    ) -> Transcript:
        """Tokenize a chat, and score the assistant's turns in `rest` with their closing tokens.

        As in transformers, the template alone decides on a BOS. If it closes a turn with no special
        token, an EOS is added at the very end, so that the model still learns to stop.
        """
        turns, variables = [*prompt, *rest], variables or {}
        text = self.template.render(turns, variables)
        trace = self._plain.trace(text, turns, variables) or Trace(
            self.template, text, turns, variables
        )
        unknown = [Origin(None, name) for name in variables if not self.template.mentions(name)]
        losses = [self._tolerated(lost, turns, len(prompt)) for lost in (*unknown, *trace.lost)]
        if most_tokens and self.encoder.is_far_longer(text, most_tokens):
            raise TooLongError(f"over {2 * most_tokens:,}")
        placed = self.encoder.encode(text)
        tokens, replies, length = placed.ids, {}, 0
        scored = np.zeros(len(tokens), bool)
        for number in range(len(prompt), len(turns)):
            if turns[number]["role"] == "assistant" and (span := trace.span(number)):
                start = self._start(text, span, turns[:number], variables)
                before, end, after = map(
                    placed.starting_before, (span.before, span.end, span.after)
                )
                following = enumerate(tokens[end:after].tolist(), end + 1)
                if closed := next((n for n, id_ in following if id_ in self.frame.closing_ids), 0):
                    end = closed
                elif "tool_calls" in turns[number]:
                    call_ends = self._end_of_call(text, turns[: number + 1], variables)
                    end = placed.starting_before(call_ends)
                first = placed.holding(start)
                scored[max(first, 1) : end] = True
                length = max(length, end if end > max(first, 1) else 0)
                # What a template writes around reasoning or a call is the reply's own.
                if span.start > start and turns[number].keys().isdisjoint(_OWN_MARKUP):
                    first = placed.holding(span.start)
                replies[number - len(prompt)] = Reply(before, first, end)
        tokens, scored = tokens[:length], scored[:length]
        if self.frame.end_of_turn is None:
            tokens = np.append(tokens, np.int32(self._tokenizer.eos_id))
            scored = np.append(scored, True)
        if most_tokens and len(tokens) > most_tokens:
            raise TooLongError(f"{len(tokens):,}")
        return Transcript(tokens, scored, replies, losses)

    def _tolerated(self, lost: Origin, turns: Sequence[Message], prompt_turns: int) -> str:
        """Return a note on something that the template left out, or raise if the loss matters."""
        if lost.turn is None:
            raise LostError(lost.field, self.template)
        turn = turns[lost.turn]
        # A model that reasons never sees its earlier reasoning, and its template says so.
        if lost.field == "reasoning" and lost.turn < prompt_turns:
            return "the template leaves out the prompt's earlier reasoning"
        if lost.field == "content" and turn["role"] != "system":
            raise InputError(
                f"the {self.template.label} leaves out text of turn {lost.turn + 1}, the "
                f"{turn['role']}'s. Set data.chat_template to one that keeps it, or remove the row."
            )
        if lost.field in turn and importance(lost.field, turn[lost.field]) == "unknown":
            return f"the template does not use a turn's {lost.field!r}"
        raise LostError("system" if lost.field == "content" else lost.field, self.template)

    def _start(
        self, text: str, span: Span, earlier: list[Message], variables: Mapping[str, Any]
    ) -> int:
        """Return the offset in the text at which the model would start to write a reply."""
        header = self.frame.header
        if header.strip() and (at := text.rfind(header, span.before, span.start + 1)) >= 0:
            return at + len(header)
        # After a tool's turn, the template may write a different header.
        if earlier and earlier[-1]["role"] == "tool":
            asked = self.template.render(earlier, {**variables, "add_generation_prompt": True})
            if text.startswith(asked) and self._is_only_a_reply(text[len(asked) : span.start]):
                return min(max(len(asked), span.before), span.start)
        return span.start

    def _is_only_a_reply(self, text: str) -> bool:
        """Return whether a text is free of the special tokens that mark turns.

        It is not if the template has no generation prompt, and so has yet to write the header.
        """
        return not any(token in text for token in self.frame.tokens)

    def _end_of_call(self, text: str, turns: list[Message], variables: Mapping[str, Any]) -> int:
        """Return where a tool call ends, by rendering the chat only as far as that turn.

        This is for a call whose closing token is not the one that closes other replies.
        """
        until = self.template.render(turns, variables).rstrip()
        if not text.startswith(until):
            raise InputError(
                f"the {self.template.label} does not show where the tool call of turn {len(turns)} "
                "ends. Write the call into that turn's content, or set data.chat_template."
            )
        return len(until)

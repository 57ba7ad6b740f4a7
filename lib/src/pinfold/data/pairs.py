"""One preference pair as tokens, or the reason that it is dropped."""

import functools
import itertools
import os

import numpy as np

from pinfold.data.chat import Chat, LostError, Transcript
from pinfold.data.fields import texts_in
from pinfold.data.layouts import read_pair
from pinfold.data.questions import Option, Question, unknown_tokens
from pinfold.data.records import Record
from pinfold.data.tokenizer import Tokenizer
from pinfold.data.turns import Message, is_blank


class PairEncoder:
    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        self._tokenizer = tokenizer
        self._chat_named = functools.cache(functools.partial(Chat, tokenizer, template))
        self._chat_named("default")  # A template that fails is not the first row's fault.

    def encode(self, record: Record) -> Question | str:
        pair = read_pair(record)
        chat = self._chat_named("tool_use" if "tools" in pair.variables else "default")
        prompt, *sides = (
            [_closed_once(turn, chat) for turn in turns]
            for turns in (pair.prompt, pair.chosen, pair.rejected)
        )
        if any(not s or s[-1]["role"] != "assistant" or is_blank(s[-1]) for s in sides):
            return "blank"
        turns = [*prompt, *sides[0], *sides[1]]
        opening = itertools.takewhile(lambda turn: turn["role"] != "assistant", turns)
        if any(chat.frame.is_around(turn["content"]) for turn in opening):
            raise record.error(
                "this prompt has been through a chat template already, and would get a second. "
                "Give its turns as plain text, or set data.chat_template to one that only joins "
                "them: {% for turn in messages %}{{ turn.content }}{% endfor %}"
            )
        if any(token in text for text in texts_in(turns) for token in chat.frame.tokens):
            return "with_special_tokens"
        try:
            first, second = (chat.encode(prompt, side, pair.variables) for side in sides)
        except LostError as error:
            how = f"{error}. Set data.chat_template to one that keeps it"
            raise record.lost(error.field, how) from None
        except Exception as error:  # The tokenizer raises plain Exception, and names no text.
            raise record.error(str(error)) from error
        if np.array_equal(first.tokens, second.tokens):
            return "identical"
        options = _scored_alike(first, second)
        if not all(option.scored.any() for option in options):
            return "blank"
        losses = [*pair.losses, *first.losses, *second.losses]
        return Question(options, 0, losses + unknown_tokens(options, self._tokenizer))


def _closed_once(turn: Message, chat: Chat) -> Message:
    is_reply = turn["role"] == "assistant"
    return turn | {"content": chat.without_ending(turn["content"])} if is_reply else turn


def _scored_alike(*sides: Transcript) -> list[Option]:
    """Two replies to one prompt are scored from the same token, so that nothing tips the margin.

    That is where their texts start, or where their tokens part if a template leads them in
    differently, as with an empty block of reasoning.
    """
    masks = [side.scored.copy() for side in sides]
    replies = [side.replies[0] for side in sides if 0 in side.replies]
    parting = len(os.path.commonprefix([side.tokens.tolist() for side in sides]))
    if len(replies) == len(sides) and all(reply.prompt_end <= parting for reply in replies):
        starts = {reply.text_start for reply in replies}
        start = max(1, min(parting, *starts) if len(starts) == 1 else parting)
        for mask, reply in zip(masks, replies, strict=True):
            mask[:start], mask[start : reply.end] = False, True
    return [Option(side.tokens, mask) for side, mask in zip(sides, masks, strict=True)]

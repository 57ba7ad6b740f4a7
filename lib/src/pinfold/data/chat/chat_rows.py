"""Turning a row's turns into transcripts, which is the same for chats and preference pairs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from pinfold.data.chat.formatting import Chat, LostError, TooLongError, Transcript
from pinfold.data.chat.turns import Message, is_blank
from pinfold.data.formats.fields import texts_in
from pinfold.data.formats.records import RowRecord
from pinfold.data.formats.streams import MAX_DOCUMENT_CHARACTERS
from pinfold.data.tokens.tokenizer import Tokenizer

TOO_LONG = "too_long"
MAX_ROW_CHARACTERS = MAX_DOCUMENT_CHARACTERS
"""The turns of one row may hold this much text."""


class ChatEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        seq_len: int,
        refusing_setting: str | None = None,
    ) -> None:
        """Set up an encoder that drops rows longer than `seq_len`.

        With a `refusing_setting`, such a row raises an error that names the setting.
        """
        self._refusing_setting = refusing_setting
        self.tokenizer, self._template, self._seq_len = tokenizer, template, seq_len
        self._chats: dict[str, Chat] = {}
        self._chat_named("default")  # A template that fails is not the first row's fault.

    def forget_words(self) -> None:
        for chat in self._chats.values():
            chat.encoder.forget()

    def _chat_named(self, name: str) -> Chat:
        if name not in self._chats:
            self._chats[name] = Chat(self.tokenizer, self._template, name)
        return self._chats[name]

    def transcripts(
        self,
        record: RowRecord,
        prompt: Sequence[Message],
        sides: Sequence[Sequence[Message]],
        variables: Mapping[str, Any],
    ) -> list[Transcript] | str:
        """Return a transcript for each continuation of the prompt, or why the row is dropped."""
        chat = self._chat_named("tool_use" if "tools" in variables else "default")
        prompt, *sides = (
            [_closed_once(turn, chat) for turn in turns] for turns in (prompt, *sides)
        )
        if any(not s or s[-1]["role"] != "assistant" or is_blank(s[-1]) for s in sides):
            return "blank"
        turns = list(itertools.chain(prompt, *sides))
        opening = itertools.takewhile(lambda turn: turn["role"] != "assistant", turns)
        if any(chat.frame.is_around(turn["content"]) for turn in opening):
            raise record.error(
                "this prompt has been through a chat template already, and would get a second. "
                "Give its turns as plain text, or set data.chat_template to one that only joins "
                "them: {% for turn in messages %}{{ turn.content }}{% endfor %}"
            )
        is_plain = all(len(turn) == 2 for turn in turns)
        texts = [turn["content"] for turn in turns] if is_plain else list(texts_in(turns))
        if sum(map(len, texts)) > MAX_ROW_CHARACTERS:
            raise record.error(
                f"a row may have at most {MAX_ROW_CHARACTERS:,} characters. Split or remove it."
            )
        if any(token in text for text in texts for token in chat.frame.tokens):
            return "with_special_tokens"
        try:
            return [chat.encode(prompt, side, variables, self._seq_len) for side in sides]
        except TooLongError as error:
            if not self._refusing_setting:
                return TOO_LONG
            raise record.error(
                f"a transcript has {error} tokens, and train.seq_len is {self._seq_len:,}. Raise "
                f"that, or set {self._refusing_setting}=drop."
            ) from None
        except LostError as error:
            how = f"{error}. Set data.chat_template to one that keeps it"
            if error.field == "reasoning" and len(sides) == 1:
                how += ", set sft.replies=last if it keeps only the last reply's"
            raise record.lost(error.field, how) from None
        except Exception as error:  # The tokenizer raises plain Exception, and names no text.
            raise record.error(str(error)) from error


def _closed_once(turn: Message, chat: Chat) -> Message:
    is_reply = turn["role"] == "assistant"
    return turn | {"content": chat.without_ending(turn["content"])} if is_reply else turn

"""A model's text as tokens: its prompts, the tokens that it stops at, and what it writes."""

import abc
import contextlib
import functools
from typing import TYPE_CHECKING

from pinfold.data.chat.reasoning import awaited_tag
from pinfold.data.tokens.decoding import CONTEXT_TOKENS, Decode, Detokenizer
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.spec.errors import InputError

if TYPE_CHECKING:  # They import NumPy, which planning does without.
    from pinfold.data.chat.formatting import Chat
    from pinfold.data.chat.turns import Message
    from pinfold.data.sets.prompts import Prompt


class Prompter(abc.ABC):
    """The encoder and decoder of a model that is sampled, whether it is stored or being trained."""

    def __init__(self, path: str, template: str | None) -> None:
        """`path` names the model in messages, and `template` replaces its own chat template."""
        self.path, self.template = path, template
        self.chat = functools.cache(self._new_chat)

    @property
    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @property
    @abc.abstractmethod
    def seq_len(self) -> int: ...

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int: ...

    @property
    @abc.abstractmethod
    def configured_stop_ids(self) -> list[int]:
        """The stop tokens that the model's own config names."""

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        ids = {self.tokenizer.eos_id, *self.configured_stop_ids}
        with contextlib.suppress(InputError):
            ids |= self.chat("default").frame.closing_ids
        return frozenset(ids)

    @functools.cached_property
    def detokenizer(self) -> Detokenizer:
        return Detokenizer(self.tokenizer)

    def decoder_after(self, prompt: list[int], is_chat: bool) -> Decode:
        """Return a function that gives the text of the tokens that follow a prompt.

        A leading space that the tokenizer adds is dropped if the prompt is empty, or if a chat
        template puts that space between its header and the reply, as Mistral's does.
        """
        last = prompt[-CONTEXT_TOKENS:]
        is_empty = prompt in (self.tokenizer.opening_ids(prompt), [self.opening_id])
        if is_empty or (is_chat and not self.detokenizer.decode(last)[-1:].isspace()):
            return self.detokenizer.decode
        return functools.partial(self.detokenizer.decode_after, last)

    def awaited_tag(self, prompt: list[int]) -> str | None:
        """Return the tag that closes reasoning which the prompt's last turn has opened."""
        ends = [at for at, number in enumerate(prompt, 1) if number in self.stop_ids]
        return awaited_tag(self.detokenizer.decode(prompt[max(ends, default=0) :]))

    def require_known(self, number: int) -> None:
        """Refuse a token with no embedding. Gemma 3's tokenizer has one more than its model."""
        if number >= self.vocab_size:
            raise InputError(
                f"The text holds {self.tokenizer.backend.id_to_token(number)}, which the tokenizer "
                f"of {self.path} has and its model lacks. Remove that from the text."
            )

    def require_template(self) -> None:
        if not (self.template or self.tokenizer.chat_template):
            raise InputError(
                f"The model {self.path} has no chat template, which chats and pairs need. Give "
                "prompts as plain text, or set chat_template."
            )

    def render(self, prompt: "Prompt", as_chat: bool) -> str:
        if isinstance(prompt.content, str) and not as_chat:
            return prompt.content
        turns: list[Message] = (
            [{"role": "user", "content": prompt.content}]
            if isinstance(prompt.content, str)
            else prompt.content
        )
        chat = self.chat("tool_use" if "tools" in prompt.variables else "default")
        if chat.frame.is_around(turns[0]["content"]):
            raise prompt.error(
                "this prompt has been through a chat template already, and would get a second. "
                "Give it as plain text, and not as a chat."
            )
        return chat.template.render(turns, {**prompt.variables, "add_generation_prompt": True})

    def encode_prompt(self, prompt: "Prompt", as_chat: bool) -> list[int]:
        """Return a prompt's token ids. As in transformers, only its template gives a chat a BOS."""
        if prompt.tokens:
            ids = self._known_ids(prompt)
        elif as_chat or not isinstance(prompt.content, str):
            text = self.render(prompt, as_chat)
            ids = self.tokenizer.backend.encode(text, add_special_tokens=False).ids
        else:
            (ids,) = self.tokenizer.encode_open([prompt.content])
        if len(ids) >= self.seq_len:
            raise prompt.error(
                f"this prompt has {len(ids):,} tokens, which leaves no room in a context of "
                f"{self.seq_len:,}. Shorten it."
            )
        self.require_known(max(ids, default=0))
        return list(ids) or [self.opening_id]

    def encode_whole(self, given: object, where: str) -> list[int]:
        """Return the ids of a text, of a chat with its last reply, or of ids, to be scored."""
        from pinfold.data.sets.prompts import text_of

        text = text_of(given, where)
        if text.tokens:
            ids = self._known_ids(text)
        elif isinstance(text.content, str):
            (ids,) = self.tokenizer.encode_open([text.content])
        else:
            rendered = self.chat("default").template.render(text.content, {})
            ids = self.tokenizer.backend.encode(rendered, add_special_tokens=False).ids
        if not 0 < len(ids) <= self.seq_len:
            raise text.error(f"it has {len(ids):,} tokens. Give from 1 to {self.seq_len:,}.")
        self.require_known(max(ids))
        return list(ids)

    def _known_ids(self, prompt: "Prompt") -> list[int]:
        ids = prompt.tokens or []
        if not prompt.content and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise prompt.error(
                f"its token ids go from {min(ids):,} to {max(ids):,}, and the model's from 0 to "
                f"{self.vocab_size - 1:,}. Encode it with the model's own tokenizer."
            )
        return ids

    @property
    def opening_id(self) -> int:
        """The token that stands before a text whose first token must be predicted too."""
        bos = self.tokenizer.special_id("bos")
        return self.tokenizer.eos_id if bos is None else bos

    def _new_chat(self, name: str) -> "Chat":
        from pinfold.data.chat.formatting import Chat

        self.require_template()
        return Chat(self.tokenizer, self.template, name)

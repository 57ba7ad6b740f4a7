"""What a chat template writes around turns, learnt by rendering small chats."""

import contextlib
import re
from dataclasses import dataclass

from pinfold.data.chat.template import Template
from pinfold.data.chat.turns import THINKING_TAGS, Message
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.spec.errors import InputError

_MARKS = "\ue000\ue001\ue002\ue003"
"""Placeholders for the turns' texts. No template writes these characters."""
_ANY_TEMPLATES_OPENING = re.compile(r"(<s>\s*|<bos>)?(<[|\uff5c]\w|\[INST\]|<start_of_turn>)")


@dataclass(frozen=True)
class Frame:
    header: str
    """The text between a user's last word and the place where the model starts to write."""
    end_of_turn: int | None
    """The token that closes the last reply, if it is an added token or the EOS."""
    closing_ids: frozenset[int]
    """The ids that close a reply: `end_of_turn`, and any that closes an earlier reply."""
    tokens: frozenset[str]
    """The special tokens that mark turns, and so must not be in a turn's text."""

    @classmethod
    def of(cls, template: Template, tokenizer: Tokenizer) -> "Frame":
        backend, eos = tokenizer.backend, tokenizer.eos_id
        added = backend.get_added_tokens_decoder()

        def added_in(text: str) -> list[int]:
            ids = backend.encode(text, add_special_tokens=False).ids
            return [token for token in ids if token in added or token == eos]

        opening, lead, ending = _gaps(template, 2)
        last, closing, written = added_in(ending)[:1], [], opening + lead + ending
        header = lead
        # Some templates refuse a chat that ends with a question, or one of several rounds.
        with contextlib.suppress(InputError):
            _, header, between, _, _ = _gaps(template, 4)
            written += between
            # The first added token after an earlier reply closes it, unless it opens a user's turn.
            opens = set(added_in(opening)) - {eos, *last, *added_in(_gaps(template, 1)[1])[:1]}
            closing = [token for token in added_in(between)[:1] if last and token not in opens]
        with contextlib.suppress(InputError):
            asked, prompted = (_gaps(template, 1, prompts)[1] for prompts in (False, True))
            is_whole = prompted != asked or prompted.strip() == header.strip()
            header = prompted if is_whole and header.startswith(prompted) else header
        special = {token for token in added_in(written) if token in added and added[token].special}
        # Without a header the template only joins texts, which must bring their own tokens.
        marking = {*special, *last, *closing, eos} if header.strip() else set()
        tokens = {t for t in map(backend.id_to_token, marking) if not THINKING_TAGS.match(t)}
        return cls(header, next(iter(last), None), frozenset(last + closing), frozenset(tokens))

    def is_around(self, text: str) -> bool:
        """Whether a prompt has been through this template already, or through another."""
        text, header = text.strip(), self.header.strip()
        if text.endswith(header) and re.search(r"[^\w\s]", header) and len(header) > 3:
            return True
        return bool(header and _ANY_TEMPLATES_OPENING.match(text)) or text.startswith(
            tuple(self.tokens)
        )


def _gaps(template: Template, count: int, prompts: bool = False) -> list[str]:
    """Return what the template writes before, between and after the turns of a chat this long."""
    roles = ("user", "assistant")
    turns: list[Message] = [{"role": roles[n % 2], "content": _MARKS[n]} for n in range(count)]
    gaps = [template.render(turns, {"add_generation_prompt": prompts})]
    for turn in turns:
        before, found, after = gaps.pop().partition(turn["content"])
        if not found:
            what = "replies" if turn["role"] == "assistant" else "a user's turns"
            raise InputError(f"The chat template leaves out {what}. Set data.chat_template.")
        gaps += [before, after]
    return gaps

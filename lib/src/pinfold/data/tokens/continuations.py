"""Tokenizing text that is scored after a context, and fitting a context into a model."""

from collections.abc import Sequence

from pinfold.data.tokens.decoding import Detokenizer
from pinfold.data.tokens.tokenizer import Tokenizer

ENCODED_APART = "a token spans the join of a question and a choice, so they are encoded apart"
_LEADS = ("", "\n", "\x00")
"""One of these stands before a text so that the tokenizer does not put a space there."""


def continuation_ids(
    tokenizer: Tokenizer, context: Sequence[int], whole: Sequence[int], text: str
) -> tuple[list[int], bool]:
    """Return the ids that spell `text` after a context, and whether they were encoded apart.

    `whole` has the ids of the context and the text together. Where one of them spans the join,
    cutting at the context's length would lose the start of the text.
    """
    if list(whole[: len(context)]) == list(context):
        return list(whole[len(context) :]), False

    def encode(part: str) -> list[int]:
        return list(tokenizer.backend.encode(part, add_special_tokens=False).ids)

    detokenizer = Detokenizer(tokenizer)
    for lead in _LEADS:
        ids = encode(lead + text)[len(encode(lead)) :]
        if detokenizer.decode_after(context, ids) == text:
            return ids, True
    # A tokenizer that normalizes text never gives it back exactly.
    return encode(text), True


def last_tokens(tokenizer: Tokenizer, context: Sequence[int], room: int) -> list[int]:
    """Cut the start of a context to fit `room` tokens, but keep a BOS, which models rely on."""
    if len(context) <= room:
        return list(context)
    opening = tokenizer.opening_ids(context)[: room - 1]
    return [*opening, *context[len(context) - room + len(opening) :]]

"""Turning token ids back into text, where a token's text depends on the tokens around it.

A SentencePiece decoder drops the space that opens its first token, and one character may take
several tokens. So ids that follow other ids are decoded together with the last few of those.
"""

import functools
import itertools
import os
import re
from collections.abc import Callable, Collection, Sequence

from pinfold.data.tokens.tokenizer import Tokenizer

CONTEXT_TOKENS = 8
"""A text is decoded with this many earlier tokens, since a character may span up to four."""
Decode = Callable[[list[int]], str]
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class Detokenizer:
    """A decoder of token ids that keeps the special tokens among them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        self._decoder = self._backend.decoder
        steps = "" if self._decoder is None else self._decoder.__getstate__().decode()
        self._has_byte_tokens = '"ByteFallback"' in steps
        self._is_byte_level = '"ByteLevel"' in steps

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self._backend.get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.special}

    def decode(self, ids: Sequence[int], skipped: Collection[int] = ()) -> str:
        """Return the text of ids that stand alone. A model's spare rows have no text."""
        named = (self._backend.id_to_token(number) for number in ids if number not in skipped)
        tokens = [token for token in named if token is not None]
        if self._decoder is None:
            return " ".join(tokens)
        if self._has_byte_tokens:
            tokens = _with_valid_bytes(tokens)
        return str(self._decoder.decode(tokens))

    def decode_after(self, context: Sequence[int], ids: Sequence[int]) -> str:
        """Return the text that ids add to the text of the ids before them."""
        context = context[-CONTEXT_TOKENS:]
        before, whole = self.decode(context), self.decode([*context, *ids])
        return whole[len(os.path.commonprefix([before, whole])) :]

    def count_bytes(self, context: Sequence[int], number: int) -> int:
        """Return how many bytes of UTF-8 a token adds, which may be part of a character."""
        token = self._backend.id_to_token(number)
        if number in self.special_tokens:
            return 0
        if self._has_byte_tokens and _BYTE_TOKEN.fullmatch(token):
            return 1
        text = self.decode_after(context, [number])
        if self._is_byte_level and "\ufffd" in self.decode([number]):
            return len(token)  # Such a vocabulary spells each byte with one character.
        return len(text.encode())


def _with_valid_bytes(tokens: list[str]) -> list[str]:
    """Replace only the bytes that form no character.

    The library replaces a whole run of byte tokens if one of them is invalid. A sample in Thai
    that is cut off within a character would lose all of its last sentence.
    """
    valid: list[str] = []
    for are_bytes, run in itertools.groupby(tokens, lambda t: bool(_BYTE_TOKEN.fullmatch(t))):
        if are_bytes:
            text = bytes(int(token[3:5], 16) for token in run).decode(errors="replace")
            valid += (f"<0x{byte:02X}>" for byte in text.encode())
        else:
            valid += run
    return valid

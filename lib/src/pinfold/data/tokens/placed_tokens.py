"""A text's tokens, with the token that lies at any place in the text.

`tokenizers` gives offsets for every token, which is slow and takes hundreds of bytes for each.
A chat needs only a few, so where a tokenizer allows it, words are looked up as in a corpus.
"""

import bisect
import functools
import itertools
import re
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pinfold.data.tokens.encoding import (
    CHECK_EVERY,
    WordTables,
    keeps_words_apart,
    lookup_fault,
    words_of,
)
from pinfold.data.tokens.tokenizer import Tokenizer

_ID_BYTES = 4
_CHECKED_CHARACTERS, _SLICE_CHARACTERS = 20_000, 2**15


class PlacedTokens(Protocol):
    ids: NDArray[np.int32]

    def starting_before(self, place: int) -> int:
        """Return how many tokens start before a character."""

    def holding(self, place: int) -> int:
        """Return the number of the first token that holds a character, or else follows it."""


class PlacingEncoder:
    """An encoder that can locate tokens in the text, and adds no special tokens of its own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._backend, self._count = tokenizer, tokenizer.backend, 0
        added = self._backend.get_added_tokens_decoder()
        is_plain = not (tokenizer.splits_special_tokens or any(t.lstrip for t in added.values()))
        self._looks_up = is_plain and keeps_words_apart(self._backend)
        # The library finds added tokens first, longest first, and encodes what is between them.
        self.added = {
            t.content: np.int32(n).tobytes() for n, t in added.items() if not t.normalized
        }
        longest_first = sorted(self.added, key=len, reverse=True)
        self.at_added = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.offsets_in = functools.lru_cache(2**14)(self._offsets_in)
        self.forget()

    def forget(self) -> None:
        self.words = WordTables(self._tokenizer, "i")

    def encode(self, text: str) -> PlacedTokens:
        if not self._looks_up:
            return _WithOffsets(self._backend.encode(text, add_special_tokens=False))
        tokens = _LookedUp(self, text)
        if len(text) <= _CHECKED_CHARACTERS:
            is_due, self._count = not self._count % CHECK_EVERY, self._count + 1
            if is_due and tokens.ids.tolist() != self._ids_of(text):
                raise lookup_fault(self._tokenizer)
        return tokens

    def is_far_longer(self, text: str, most: int) -> bool:
        """Whether a text has over twice this many tokens. It reads no further than it must."""
        if len(text) <= max(8 * most, _SLICE_CHARACTERS):  # It costs little to encode it whole.
            return False
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            # A cut adds a token or two, so twice the limit leaves no doubt.
            count += len(self._ids_of(text[start : start + _SLICE_CHARACTERS]))
            if count > 2 * most:
                return True
        return False

    def _ids_of(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def _offsets_in(self, word: str) -> "_WithOffsets":
        return _WithOffsets(self._backend.encode(word, add_special_tokens=False))


class _WithOffsets:
    def __init__(self, encoding: Any) -> None:
        self.ids, offsets = np.array(encoding.ids, np.int32), encoding.offsets
        self._starts, self._ends = [start for start, _ in offsets], [end for _, end in offsets]

    def starting_before(self, place: int) -> int:
        return bisect.bisect_left(self._starts, place)

    def holding(self, place: int) -> int:
        return min(bisect.bisect_right(self._ends, place), self.starting_before(place))


class _LookedUp:
    """A text's tokens, found by cutting it at added tokens and looking up each word between."""

    def __init__(self, encoder: PlacingEncoder, text: str) -> None:
        self._encoder = encoder
        self._stretches = encoder.at_added.split(text)
        """The pieces of the text, in which plain text and added tokens alternate."""
        pieces = [
            encoder.added[stretch] if number % 2 else encoder.words.ids_of(stretch)
            for number, stretch in enumerate(self._stretches)
        ]
        self._places = [0, *itertools.accumulate(map(len, self._stretches))]
        self._bytes_before = [0, *itertools.accumulate(map(len, pieces))]
        self._words_of: dict[int, tuple[list[str], list[int], list[int]]] = {}
        self.ids = np.frombuffer(b"".join(pieces), np.int32)

    def starting_before(self, place: int) -> int:
        count, word, within = self._word_at(place)
        return count + (word.starting_before(within) if word else within > 0)

    def holding(self, place: int) -> int:
        count, word, within = self._word_at(place)
        return count + (word.holding(within) if word else 0)

    def _word_at(self, place: int) -> tuple[int, _WithOffsets | None, int]:
        """Return the tokens before a character's word, that word, and the character's place in it.

        The word is None where its offsets are not needed: at its start, or in an added token.
        """
        number = bisect.bisect_right(self._places, place) - 1
        count, within = self._bytes_before[number] // _ID_BYTES, place - self._places[number]
        if not within or number % 2:
            return count, None, within
        first = self._stretches[number].partition(" ")[0]
        if within < len(first) and not first[-1].isspace():
            return count, self._encoder.offsets_in(first), within
        words, starts, bytes_before = self._words_in(number)
        at = bisect.bisect_right(starts, within) - 1
        word = self._encoder.offsets_in(" " + words[at] if at else words[at])
        return count + bytes_before[at] // _ID_BYTES, word, within - starts[at]

    def _words_in(self, number: int) -> tuple[list[str], list[int], list[int]]:
        """Return a stretch's words, where each starts with its space, and the bytes before it."""
        if number not in self._words_of:
            words, tables = words_of(self._stretches[number]), self._encoder.words
            ends = itertools.accumulate(
                (len(word) + 1 for word in words[1:]), initial=len(words[0])
            )
            ids = [tables.first[words[0]], *map(tables.later.__getitem__, words[1:])]
            self._words_of[number] = words, [0, *ends], [0, *itertools.accumulate(map(len, ids))]
        return self._words_of[number]

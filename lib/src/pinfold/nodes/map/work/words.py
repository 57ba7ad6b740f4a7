"""Cutting texts of any script into words, and hashing runs of them, a whole batch at a time.

Letter case, spacing and the punctuation of prose make no difference to a hash. Operators,
brackets, signs, accents and tone marks do, since `a + b` is not `a - b`.
"""

import enum
import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

WORD = 12
"""The weight of a word. In a script with no spaces, a letter has a part of this weight."""
_BATCH_CHARACTERS = 2**18
"""The size of a batch, which is small enough for its arrays to stay in the processor's cache."""


class _Kind(enum.IntEnum):
    SPACE = 0
    PAUSE = enum.auto()
    """Punctuation of prose, which may also be part of code or mathematics."""
    SYMBOL = enum.auto()
    MARK = enum.auto()
    LETTER = enum.auto()
    DIGIT = enum.auto()
    HAN = enum.auto()
    KANA = enum.auto()
    THAI = enum.auto()
    """A Thai, Lao, Khmer or Burmese letter."""
    UNSEEN = 15


_LETTERS_IN_A_WORD = {_Kind.HAN: 2, _Kind.KANA: 3, _Kind.THAI: 4}
"""About how many letters count as a word in each script without spaces. Marks are not counted."""
_SCRIPTS = {
    _Kind.HAN: ("CJK ", "IDEOGRAPHIC "),
    _Kind.KANA: ("HIRAGANA", "KATAKANA"),
    _Kind.THAI: ("THAI ", "LAO ", "KHMER ", "MYANMAR "),
}
_PAUSES = (
    ".,;:?!-\"'`\u00a1\u00ab\u00b7\u00bb\u00bf\u060c\u061b\u061f\u0964\u0965\u0f0b\u2013\u2014"
    "\u201e\u2026\u3001\u3002\u300c\u300d\u300e\u300f\u30fb"
)
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_OTHER_FORMS = re.compile("[\u2010\u2011\u2018\u2019\u201c\u201d\u2212\uff01-\uffef]+")
_USUAL_FORMS = str.maketrans("\u2010\u2011\u2018\u2019\u201c\u201d\u2212", "--''\"\"-")
_HASH_BASE = 0x9E3779B97F4A7C15
"""The base of the polynomial hash. It is odd, so that it has an inverse modulo 2**64."""
_STARTS_A_WORD = 21
"""The bit that is set when a word's first character is hashed, which tells `1 23` from `12 3`."""
_kinds = np.full(sys.maxunicode + 1, _Kind.UNSEEN, np.uint8)


class Words:
    """The words of some texts, numbered through the batch.

    A place counts the characters that are left once spaces and pauses are taken out.
    """

    def __init__(self, texts: Sequence[str], is_strict: bool = False) -> None:
        """Cut texts into words, leaving out spaces and pauses.

        If `is_strict`, a pause is left out only where it ends a word of prose, which tells `n!`
        from `n`. Otherwise nearly all pauses are, so that a quote is found however it is
        punctuated.
        """
        plain = list(map(_normalized, texts))
        # Two spaces on each side, so that every character has neighbours to look at.
        self._text = "  ".join(["", *plain, ""])
        codes = np.frombuffer(self._text.encode("utf-32-le", "surrogatepass"), np.uint32)
        kinds = _kinds_of(codes)
        weights = np.pad(_weights_by_pair().take(kinds[:-1] << 4 | kinds[1:]), (1, 0))
        self._kept = np.flatnonzero(_is_kept(codes, kinds, is_strict))
        weights, self._is_in_word = weights.take(self._kept), kinds.take(self._kept) >= _Kind.MARK
        self._is_start = weights > 0
        self.starts = np.flatnonzero(self._is_start)
        """The place of each word's first letter."""
        self.weights = np.pad(weights.take(self.starts).cumsum(dtype=np.int64), (1, 0))
        """The weight of all words before each, and then of all."""
        self.bounds = self._kept.searchsorted(np.cumsum([0, *(len(text) + 2 for text in plain)]))
        """The place where each text starts, and then the end of the last."""
        self.firsts = self.starts.searchsorted(self.bounds)
        """The number of each text's first word, and then the number of words."""
        self.owners = np.repeat(np.arange(len(texts)), np.diff(self.firsts))
        """The number of each word's text."""
        values = codes.take(self._kept).astype(np.uint64)
        values[self.starts] |= 1 << _STARTS_A_WORD
        powers, self._inverses = _powers(len(values) + 1)
        self._sums = np.zeros(len(values) + 1, np.uint64)
        np.cumsum(np.multiply(values, powers[: len(values)], out=values), out=self._sums[1:])

    @functools.cached_property
    def ends(self) -> Any:
        """The place after each word's last letter."""
        goes_on = self._is_in_word[1:] & ~self._is_start[1:]
        return np.flatnonzero(self._is_in_word & ~np.pad(goes_on, (0, 1))[: len(self._kept)]) + 1

    def after_run(self, words: int) -> Any:
        """Return, for each word, the number of the word after a run of this many from it.

        That number is past `firsts` of the next text where a text ends before the run does.
        """
        if self.weights[-1] == WORD * len(self.starts):
            return np.arange(len(self.starts)) + words
        return self.weights.searchsorted(self.weights[:-1] + WORD * words)

    def hashes(self, starts: Any, ends: Any) -> Any:
        """Return a 64-bit hash of what lies between each pair of places."""
        return mixed(
            (self._sums.take(ends) - self._sums.take(starts)) * self._inverses.take(starts)
        )

    def text_between(self, start: int, end: int) -> str:
        return self._text[self._kept[start] : self._kept[end - 1] + 1]


def in_batches[T](items: Iterable[T], text_of: Callable[[T], str]) -> Iterator[list[T]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        # An empty text has a cost too, and its row takes memory.
        if (characters := characters + len(text_of(item)) + 64) >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def mixed(numbers: Any) -> Any:
    """Spread each bit of 64-bit numbers over all the others, with SplitMix64's finalizer."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ numbers >> shift) * np.uint64(factor)
    return numbers ^ numbers >> 31


def _normalized(text: str) -> str:
    if text.isascii():
        return text.lower()
    # NFKC would do all this, but also makes x squared into x2.
    text = _OTHER_FORMS.sub(lambda run: _usual_form(run[0]), _INVISIBLE.sub("", text))
    return unicodedata.normalize("NFC", text.casefold())


def _usual_form(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_USUAL_FORMS)


def _kinds_of(codes: Any) -> Any:
    kinds = _kinds.take(codes)
    if kinds.max() == _Kind.UNSEEN:
        for code in np.unique(codes[kinds == _Kind.UNSEEN]).tolist():
            _kinds[code] = _kind_of(chr(code))
        kinds = _kinds.take(codes)
    return kinds


def _kind_of(character: str) -> _Kind:
    category = unicodedata.category(character)
    if character.isspace() or category == "Cc":
        return _Kind.SPACE
    if character in _PAUSES:
        return _Kind.PAUSE
    if category == "Nd":
        return _Kind.DIGIT
    if category.startswith("M"):
        return _Kind.MARK
    if category.startswith("L") or character == "_":
        name = unicodedata.name(character, "")
        return next((k for k, names in _SCRIPTS.items() if name.startswith(names)), _Kind.LETTER)
    return _Kind.SYMBOL


def _is_kept(codes: Any, kinds: Any, is_strict: bool) -> Any:
    """Say of each character whether it counts. Every letter and symbol does, and some pauses."""
    is_kept, pauses = kinds >= _Kind.SYMBOL, np.flatnonzero(kinds == _Kind.PAUSE)
    before, after, pause = kinds[pauses - 1], kinds[pauses + 1], codes[pauses]
    if is_strict:
        ends_a_word = (before == _Kind.LETTER) & (kinds[pauses - 2] == _Kind.LETTER)
        ends_a_word |= (before == _Kind.MARK) | (before == _Kind.PAUSE)
        is_in_prose = ends_a_word & ((after <= _Kind.PAUSE) | (after >= _Kind.HAN))
        is_kept[pauses] = ~(is_in_prose | (before >= _Kind.HAN))
    else:
        is_sign = (pause == ord("-")) & (before <= _Kind.SYMBOL) & (after >= _Kind.SYMBOL)
        is_point = (pause == ord(".")) & (before == _Kind.DIGIT) & (after == _Kind.DIGIT)
        is_operator = (pause == ord("!")) & (codes[pauses + 1] == ord("="))
        is_kept[pauses] = is_sign | is_point | is_operator
    return is_kept


@functools.cache
def _weights_by_pair() -> Any:
    """Map the kinds of two characters in a row to the weight of the word that the second starts."""
    weights = np.zeros((16, 16), np.uint8)
    for before, kind in itertools.product(_Kind, repeat=2):
        is_after_a_break = before < _Kind.MARK or (before >= _Kind.HAN and kind != _Kind.MARK)
        if kind in _LETTERS_IN_A_WORD:
            weights[before, kind] = WORD // _LETTERS_IN_A_WORD[kind]
        elif kind >= _Kind.MARK and is_after_a_break:
            weights[before, kind] = WORD
    return weights.ravel()


def _powers(count: int) -> tuple[Any, Any]:
    """Return at least this many powers of the hash's base, and of its inverse modulo 2^64."""
    return _usual_powers() if count <= 2 * _BATCH_CHARACTERS else _new_powers(count)


@functools.cache
def _usual_powers() -> tuple[Any, Any]:
    return _new_powers(2 * _BATCH_CHARACTERS)


def _new_powers(count: int) -> tuple[Any, Any]:
    forward, inverse = (
        np.full(count, base, np.uint64) for base in (_HASH_BASE, pow(_HASH_BASE, -1, 2**64))
    )
    return forward.cumprod(out=forward), inverse.cumprod(out=inverse)

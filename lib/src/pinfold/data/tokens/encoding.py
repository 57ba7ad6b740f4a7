"""Encoding documents as the bytes of their token ids. All ids come from `tokenizers`.

Most tokenizers cannot join a word to the space that follows it, and look no further back than that
space. Then a text's ids are those of its words, and each word is asked for only once.
"""

import array
import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.spec.errors import PinfoldError

_BETWEEN_WORDS = re.compile(r" (?<=\S )")
_WITHIN_A_GAP = re.compile(r" (?<!\S )")
_UP_TO_A_LETTERS_END = re.compile(r"[^A-Za-z]*+[A-Za-z]++(?=.)", re.DOTALL)
_BYTE_LEVEL = {"": "", " ": "\u0120"}
"""A byte-level vocabulary spells a space with this letter."""
_MOST_WORDS, _LONGEST_WORD = 2**18, 48
CHECK_EVERY, _CHECKED_CHARACTERS = 500, 5000
_SLICE_CHARACTERS = 2**18
_SPLIT_RULES = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
}
"""The pre-tokenizer patterns of Llama 3 and OLMo 2 (up to three digits), and of Qwen (one)."""


def token_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<u4"


class Encoder:
    """An encoder that gives the ids of `Tokenizer.encode` as bytes, caching words if it can."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.code = "H" if token_type(tokenizer) == "<u2" else "I"
        """The type code of an `array` of the tokenizer's ids."""
        self._eos = self.as_bytes([tokenizer.eos_id])
        bos = tokenizer.special_id("bos")
        self._bos = b"" if bos is None else self.as_bytes([bos])
        frame = tokenizer.frame if keeps_words_apart(tokenizer.backend) else None
        self._frame = frame and (self.as_bytes(frame[0]), self.as_bytes(frame[1]))
        self.forget()

    def forget(self) -> None:
        self._words, self._count = WordTables(self._tokenizer, self.code), 0

    def as_bytes(self, ids: Sequence[int]) -> bytes:
        return array.array(self.code, ids).tobytes()

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        if self._frame is None:
            return list(map(self.as_bytes, self._tokenizer.encode(texts)))
        for text in texts[-self._count % CHECK_EVERY :: CHECK_EVERY]:
            self._check(text[:_CHECKED_CHARACTERS], self._frame)
        self._count += len(texts)
        return [self._by_words(text, self._frame) for text in texts]

    def _by_words(self, text: str, frame: tuple[bytes, bytes]) -> bytes:
        ids = b"".join([frame[0], self._words.ids_of(text), frame[1]])
        end = len(ids)
        while ids.endswith(self._eos, 0, end):
            end -= len(self._eos)
        is_doubled = ids.startswith(self._bos * 2, 0, end)
        return ids[len(self._bos) if is_doubled else 0 : end] + self._eos

    def _check(self, text: str, frame: tuple[bytes, bytes]) -> None:
        if self._by_words(text, frame) != self.as_bytes(self._tokenizer.encode([text])[0]):
            raise lookup_fault(self._tokenizer)


def lookup_fault(tokenizer: Tokenizer) -> PinfoldError:
    return PinfoldError(
        f"The tokenizer {tokenizer.path} gives a text other ids than it gives its words, which "
        "pinfold had ruled out. That is a fault in pinfold: please report it."
    )


class WordTables:
    """The ids of the words seen so far, as the bytes of an `array` with this type code."""

    def __init__(self, tokenizer: Tokenizer, code: str) -> None:
        may_split = _splitting_test(tokenizer.backend)
        self.first = _Words(tokenizer, code, "", may_split)
        """Maps a word at the start of a text to its token ids."""
        self.later = _Words(tokenizer, code, " ", may_split, self.first)
        """Maps a word that follows a space to its token ids."""

    def ids_of(self, text: str) -> bytes:
        if " " not in text:
            return self.first[text]
        pieces, start, look_up = [], 0, self.later.__getitem__
        while start <= len(text):  # In slices, so that a long document needs little memory.
            cut = _BETWEEN_WORDS.search(text, start + _SLICE_CHARACTERS)
            end = cut.start() if cut else len(text)
            words = iter(words_of(text[start:end]))
            if not start:
                pieces.append(self.first[next(words)])
            pieces.append(b"".join(map(look_up, words)))
            start = end + 1
        return b"".join(pieces)


class _Words(dict[str, bytes]):
    def __init__(
        self,
        tokenizer: Tokenizer,
        code: str,
        lead: str,
        may_split: Callable[[str], bool],
        endings: "_Words | None" = None,
    ) -> None:
        self._code, self._encode, self._lead = code, tokenizer.backend.encode, lead
        self._tokenize = tokenizer.backend.model.tokenize
        self._may_split, self._endings = may_split, self if endings is None else endings

    def __missing__(self, word: str) -> bytes:
        is_short = len(word) <= _LONGEST_WORD
        # Most new words are a known one with punctuation after it.
        if is_short and (head := _UP_TO_A_LETTERS_END.match(word)) and self._may_split(word):
            ids = self[head[0]] + self._endings[word[head.end() :]]
        elif word.isalpha() and self._may_split(word):
            # It is one piece, so the rules that find pieces have nothing to do.
            numbers = [token.id for token in self._tokenize(_BYTE_LEVEL[self._lead] + word)]
            ids = array.array(self._code, numbers).tobytes()
        else:
            numbers = self._encode(self._lead + word, add_special_tokens=False).ids
            ids = array.array(self._code, numbers).tobytes()
        if len(self) >= _MOST_WORDS:
            self.clear()
        if is_short:
            self[word] = ids
        return ids


def words_of(text: str) -> list[str]:
    """Return a text's words, each without the one space before it."""
    # Splitting at every space takes half the time.
    return _BETWEEN_WORDS.split(text) if _WITHIN_A_GAP.search(text) else text.split(" ")


@functools.lru_cache(maxsize=4)
def _splitting_test(backend: Any) -> Callable[[str], bool]:
    """Return a test of whether a word's ids are those of its letters, and then those of the rest.

    Every byte-level rule that `keeps_words_apart` accepts ends a piece where letters end.
    """
    rule = _settings(backend.pre_tokenizer)
    last = rule.get("pretokenizers", [rule])[-1] if rule else {}
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    added = [text for text in added if not text.isspace()]
    if last.get("add_prefix_space", True) or any(text.startswith(" ") for text in added):
        return lambda _: False
    openings = {text[0] for text in added}
    return lambda word: word.isascii() and openings.isdisjoint(word)


def keeps_words_apart(backend: Any) -> bool:
    """Return whether it is certain that a text's ids are just those of its words in turn."""
    normalizer, rule = map(_settings, (backend.normalizer, backend.pre_tokenizer))
    added = backend.get_added_tokens_decoder().values()
    if any(
        token.rstrip or token.single_word or re.search(r"\S ", token.content) for token in added
    ):
        return False
    if any(step["type"] != "NFC" for step in normalizer.get("normalizers", [normalizer]) if step):
        return False
    match rule.get("pretokenizers", [rule]):
        case [{"type": "Whitespace" | "WhitespaceSplit"}] | [
            {"type": "ByteLevel", "use_regex": True}
        ]:
            return True
        case [{"type": "Digits"}, {"type": "ByteLevel", "use_regex": True}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ]:
            return pattern in _SPLIT_RULES
    return False


def _settings(part: Any) -> dict[str, Any]:
    return {} if part is None else dict(json.loads(part.__getstate__()))

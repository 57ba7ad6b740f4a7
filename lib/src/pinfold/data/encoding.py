"""Documents as the bytes of their ids. All ids come from `tokenizers`.

Most tokenizers cannot join a word to the space that follows it, and look no further back than that
space. Then a text's ids are those of its words, and each word is asked for only once.
"""

import array
import json
import re
from collections.abc import Sequence
from typing import Any

from pinfold.data.tokenizer import Tokenizer
from pinfold.spec.errors import PinfoldError

_BETWEEN_WORDS = re.compile(r" (?<=\S )")
_WITHIN_A_GAP = re.compile(r" (?<!\S )")
_MOST_WORDS, _LONGEST_WORD = 2**18, 48
_CHECK_EVERY, _CHECKED_CHARACTERS = 500, 5000
_SLICE_CHARACTERS = 2**18
_SPLIT_RULES = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
}
"""Of Llama 3 and OLMo 2, and of Qwen."""


def token_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<u4"


class Encoder:
    """`encode` gives what `Tokenizer.encode` does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.code = "H" if token_type(tokenizer) == "<u2" else "I"
        """Of an `array` of its ids."""
        self._eos = self.as_bytes([tokenizer.eos_id])
        bos = tokenizer.special_id("bos")
        self._bos = b"" if bos is None else self.as_bytes([bos])
        frame = tokenizer.frame if keeps_words_apart(tokenizer.backend) else None
        self._frame = frame and (self.as_bytes(frame[0]), self.as_bytes(frame[1]))
        self.forget()

    def forget(self) -> None:
        self._first, self._later = (_Words(self, self._tokenizer, lead) for lead in ("", " "))
        self._count = 0

    def as_bytes(self, ids: Sequence[int]) -> bytes:
        return array.array(self.code, ids).tobytes()

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        if self._frame is None:
            return list(map(self.as_bytes, self._tokenizer.encode(texts)))
        for text in texts[-self._count % _CHECK_EVERY :: _CHECK_EVERY]:
            self._check(text[:_CHECKED_CHARACTERS], self._frame)
        self._count += len(texts)
        return [self._by_words(text, self._frame) for text in texts]

    def _by_words(self, text: str, frame: tuple[bytes, bytes]) -> bytes:
        pieces, start, look_up = [frame[0]], 0, self._later.__getitem__
        while start <= len(text):  # In slices, so that a long document needs little memory.
            cut = _BETWEEN_WORDS.search(text, start + _SLICE_CHARACTERS)
            end = cut.start() if cut else len(text)
            words = iter(_words_of(text[start:end]))
            pieces += [] if start else [self._first[next(words)]]
            pieces.append(b"".join(map(look_up, words)))
            start = end + 1
        ids = b"".join([*pieces, frame[1]])
        end = len(ids)
        while ids.endswith(self._eos, 0, end):
            end -= len(self._eos)
        is_doubled = ids.startswith(self._bos * 2, 0, end)
        return ids[len(self._bos) if is_doubled else 0 : end] + self._eos

    def _check(self, text: str, frame: tuple[bytes, bytes]) -> None:
        if self._by_words(text, frame) != self.as_bytes(self._tokenizer.encode([text])[0]):
            raise PinfoldError(
                f"The tokenizer {self._tokenizer.path} gives a text other ids than it gives its "
                "words, which pinfold had ruled out. That is a fault in pinfold: please report it."
            )


class _Words(dict[str, bytes]):
    def __init__(self, encoder: Encoder, tokenizer: Tokenizer, lead: str) -> None:
        self._code, self._encode, self._lead = encoder.code, tokenizer.backend.encode, lead

    def __missing__(self, word: str) -> bytes:
        found = self._encode(self._lead + word, add_special_tokens=False).ids
        ids = array.array(self._code, found).tobytes()
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_WORD:
            self[word] = ids
        return ids


def _words_of(text: str) -> list[str]:
    """Without the one space before each. Splitting at every space takes half the time."""
    return _BETWEEN_WORDS.split(text) if _WITHIN_A_GAP.search(text) else text.split(" ")


def keeps_words_apart(backend: Any) -> bool:
    """Only for rules of which that is certain."""
    normalizer, rule = map(_settings, (backend.normalizer, backend.pre_tokenizer))
    added = backend.get_added_tokens_decoder().values()
    if any(
        token.rstrip or token.single_word or re.search(r"\S ", token.content) for token in added
    ):
        return False
    if any(one["type"] != "NFC" for one in normalizer.get("normalizers", [normalizer]) if one):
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

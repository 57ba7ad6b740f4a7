"""How datatrove is to cut text into words."""

import regex
from datatrove.utils.hashing import HashConfig
from datatrove.utils.logging import logger
from datatrove.utils.text import TextNormConfig
from datatrove.utils.word_tokenizers import WordTokenizer

HASHING = HashConfig(hash_fc="sha1")
"""Its default needs an older xxhash than the engines lock."""
NORMALIZING = TextNormConfig(norm_numbers=False)
"""Its default takes every number for 0, and so two tables for the same."""
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
logger.disable("datatrove")


class Words(WordTokenizer):
    """By spaces, and by letters in scripts that have none. datatrove's own need a model."""

    def __init__(self, least: int = 0) -> None:
        """A text with fewer words is filled up, so that it matches only its own copies."""
        super().__init__()
        self._least = least

    def word_tokenize(self, text: str) -> list[str]:
        words: list[str] = text.split() if text.isascii() else _WORD.findall(text)
        return words and words + [""] * (self._least - len(words))

    def sent_tokenize(self, text: str) -> list[str]:
        return [text]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [(0, len(text))]

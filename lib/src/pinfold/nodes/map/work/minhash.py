"""MinHash with banding (Broder 1997): which documents are near-duplicates of an earlier one."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pinfold.nodes.map.spec import Deduplicate
from pinfold.nodes.map.work.words import WORD, Words, mixed

_BLANK = 0
"""The hash of an empty text in every band. Such a text is never taken for a near-duplicate."""


def band_hashes(texts: Sequence[str], settings: Deduplicate) -> Any:
    """Return a 64-bit hash for each band and text. Texts that share one are near-duplicates."""
    shingles, counts = _shingles(Words(texts, is_strict=True), settings.shingle_words)
    hashes = np.full((settings.bands, len(texts)), _BLANK, np.uint64)
    if not len(shingles):
        return hashes
    offsets = (counts.cumsum() - counts)[counts > 0]
    # The shingles are hashes already, so a multiplication orders them anew as if at random.
    factors = mixed(np.arange(1, settings.bands * settings.hashes_per_band + 1, dtype=np.uint64))
    factors = (factors.astype(np.uint32) | 1).reshape(settings.bands, -1)
    shingles, permuted = shingles.astype(np.uint32), np.empty(len(shingles), np.uint32)
    for band, band_factors in zip(hashes, factors, strict=True):
        combined = np.zeros(len(offsets), np.uint64)
        for factor in band_factors:
            np.multiply(shingles, factor, out=permuted)
            combined = mixed(combined + np.minimum.reduceat(permuted, offsets))
        band[counts > 0] = combined | 1
    return hashes


def _shingles(words: Words, size: int) -> tuple[Any, Any]:
    """Return the hashes of each text's shingles, text by text, and how many each text has.

    Shorter shingles run into and out of a text. So a word at its edge counts as much as any
    other, and two short texts that differ in one word or sign share few shingles.
    """
    owners, numbers = words.owners, np.arange(len(words.starts))
    first_word, next_text = words.firsts[owners], words.firsts[owners + 1]
    text_start, text_end = words.bounds[owners], words.bounds[owners + 1]
    # Symbols go with the word after them, and at a text's end with its last word.
    begins = np.where(numbers == first_word, text_start, np.roll(words.ends, 1))
    after = words.after_run(size)
    ends = np.where(after < next_text, begins.take(after, mode="clip"), text_end)
    weight_before = words.weights[:-1] - words.weights[first_word]
    opening = np.flatnonzero((weight_before > 0) & (weight_before < WORD * size))
    wordless = np.flatnonzero((np.diff(words.firsts) == 0) & (np.diff(words.bounds) > 0))
    texts = np.concatenate([owners, owners[opening], wordless])
    hashes = words.hashes(
        np.concatenate([begins, text_start[opening], words.bounds[wordless]]),
        np.concatenate([ends, begins[opening], words.bounds[wordless + 1]]),
    )
    return hashes[texts.argsort(kind="stable")], np.bincount(texts, minlength=len(words.bounds) - 1)


def first_of_cluster(bands: Iterable[Any], documents: int) -> Any:
    """Return, for each document, the first one that a chain of shared hashes joins it to.

    `bands` gives one band's hashes of all documents at a time, so only one is in memory.
    """
    firsts = np.arange(documents)
    for hashes in bands:
        order = hashes.argsort()
        in_order = hashes[order]
        pairs = np.flatnonzero((in_order[1:] == in_order[:-1]) & (in_order[1:] != _BLANK))
        left, right = order[pairs], order[pairs + 1]
        while (is_apart := firsts[left] != firsts[right]).any():
            left, right = firsts[left[is_apart]], firsts[right[is_apart]]
            np.minimum.at(firsts, np.maximum(left, right), np.minimum(left, right))
            while not np.array_equal(higher := firsts[firsts], firsts):
                firsts = higher
    return firsts

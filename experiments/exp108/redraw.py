"""A row transform that writes each chain anew, as another entry's name would have seeded it."""

from typing import Any

import numpy as np
from contacts import POSITIONS


def redraw(row: Any, rng: np.random.Generator) -> None:
    """Draws each document's start position, its statements' order, and each contact's direction.

    A part of a document that was too long for a row is redrawn within itself.
    """
    names = ("p0", "begin_sequence", "begin_statements", "contact")
    first, sequence, statements, contact = (row.tokenizer.token_to_id(f"<{n}>") for n in names)
    for span in row.documents():
        tokens = row.tokens[span]
        is_position = (tokens >= first) & (tokens < first + POSITIONS)
        shifted = tokens[is_position] - first + rng.integers(POSITIONS)
        tokens[is_position] = first + shifted % POSITIONS

        for start in np.flatnonzero(tokens == sequence) + 1:
            end = min(np.flatnonzero(tokens == statements), default=len(tokens))
            residues = tokens[start : end - (end - start) % 2].reshape(-1, 2)
            rng.shuffle(residues)

        starts = np.flatnonzero(tokens[:-2] == contact)
        pairs = starts[:, None] + [1, 2]
        tokens[pairs] = rng.permuted(rng.permutation(tokens[pairs]), axis=1)

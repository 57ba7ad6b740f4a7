"""Packing documents into rows of one length. No token is dropped."""

import array
import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.data.shards.cached import build_once
from pinfold.data.tokens.corpus import Corpus
from pinfold.store.location import Location

Piece = tuple[int, int]
"""Where a document, or a part of a long one, starts among the corpus's tokens, and its length."""
_WINDOW = 8192
"""Best fit looks at this many pieces at a time, which bounds its memory."""


@dataclass(frozen=True)
class Packing:
    """A corpus packed into rows, as two files in `folder`.

    `pieces` lists the pieces row by row, and `offsets` says where each row's first piece is.
    """

    corpus: Corpus
    seq_len: int
    folder: Location
    rows: int
    split_documents: int

    @property
    def padding(self) -> float:
        return 1 - self.corpus.tokens / (self.rows * self.seq_len)

    @property
    def folders(self) -> list[Location]:
        return [self.folder, self.corpus.folder, self.corpus.shelf]

    def describe(self) -> dict[str, Any]:
        """Return what became of a split's rows, for the record."""
        corpus = self.corpus
        return {
            "documents": corpus.documents,
            "blank_rows": corpus.blank,
            "split_documents": self.split_documents,
            "tokens": corpus.tokens,
            "unknown_tokens": corpus.unknown,
            "rows": self.rows,
            "padding": round(self.padding, 4),
        }


def pack(corpus: Corpus, seq_len: int, strategy: str, home: Location | None = None) -> Packing:
    def build(folder: Path) -> dict[str, Any]:
        lengths: Iterable[int] = (n for chunk in corpus.column("length") for n in chunk.tolist())
        if strategy == "chunks":
            lengths = [corpus.tokens]
        arrange = best_fit if strategy == "best_fit" else in_order
        rows = written = 0
        with (folder / "pieces").open("wb") as pieces, (folder / "offsets").open("wb") as offsets:
            offsets.write(array.array("q", [0]).tobytes())
            for row in arrange(cut(lengths, seq_len), seq_len):
                rows, written = rows + 1, written + len(row)
                pieces.write(array.array("q", itertools.chain(*row)).tobytes())
                offsets.write(array.array("q", [written]).tobytes())
        split = sum(int((chunk > seq_len).sum()) for chunk in corpus.column("length"))
        return {"rows": rows, "split_documents": split}

    folder, summary = build_once("packings", [corpus.folder.name, seq_len, strategy], build, home)
    return Packing(corpus, seq_len, folder, **summary)


def cut(lengths: Iterable[int], seq_len: int) -> Iterator[Piece]:
    """Yield each document as one piece if it fits a row, or else in pieces of a row's length."""
    start = 0
    for length in lengths:
        for offset in range(0, length, seq_len):
            yield start + offset, min(seq_len, length - offset)
        start += length


def in_order(pieces: Iterable[Piece], seq_len: int) -> Iterator[list[Piece]]:
    row: list[Piece] = []
    free = seq_len
    for piece in pieces:
        if piece[1] > free:
            yield row
            row, free = [], seq_len
        row.append(piece)
        free -= piece[1]
    if row:
        yield row


def best_fit(pieces: Iterable[Piece], seq_len: int) -> Iterator[list[Piece]]:
    """Pack pieces into rows by best fit decreasing.

    See Ding et al. 2024, "Fewer Truncations Improve Language Modeling".
    """
    for window in itertools.batched(pieces, _WINDOW):
        rows: list[list[Piece]] = []
        room: list[tuple[int, int]] = []
        for piece in sorted(window, key=lambda piece: -piece[1]):
            at = bisect.bisect_left(room, (piece[1], 0))
            if at == len(room):
                rows.append([])
                room.append((seq_len, len(rows) - 1))
            free, row = room.pop(at)
            rows[row].append(piece)
            bisect.insort(room, (free - piece[1], row))
        yield from rows

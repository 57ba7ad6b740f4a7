"""Whole chats, packed into rows."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pinfold.data.batching.packing import best_fit, in_order
from pinfold.data.tokens.questions import Option, Questions
from pinfold.store.location import Location
from pinfold.store.records import SplitCounts


@dataclass(frozen=True, eq=False)
class Transcripts:
    """Whole chats, packed into rows.

    `members` lists the chats' numbers row by row, and `offsets` says where each row starts.
    """

    chats: Questions
    seq_len: int
    members: NDArray[np.int64]
    offsets: NDArray[np.int64]

    @classmethod
    def packed(cls, chats: Questions, seq_len: int, strategy: str) -> "Transcripts":
        arrange = best_fit if strategy == "best_fit" else in_order
        members, offsets = [], [0]
        for row in arrange(enumerate(chats.column("tokens").tolist()), seq_len):
            members += [number for number, _ in row]
            offsets.append(len(members))
        return cls(chats, seq_len, np.array(members), np.array(offsets))

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def folders(self) -> list[Location]:
        return self.chats.folders

    def members_of(self, rows: Iterable[int]) -> list[int]:
        return [
            int(n) for row in rows for n in self.members[self.offsets[row] : self.offsets[row + 1]]
        ]

    def in_row(self, number: int) -> list[Option]:
        return [chat.options[0] for chat in self.chats.read(self.members_of([number]))]

    def describe(self) -> SplitCounts:
        counts = self.chats.describe()
        padding = 1 - counts["tokens"] / (self.rows * self.seq_len)
        return counts | {"rows": self.rows, "padding": round(padding, 4)}

"""An SFT run's chats: which are kept, which of them validate, and how they fill rows."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pinfold.data.batching.held_out import hold_out, read_split, require_apart
from pinfold.data.batching.packing import best_fit, in_order
from pinfold.data.tokens.corpus import TokenCache
from pinfold.data.tokens.questions import Option, Questions
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.sft.spec import Sft
from pinfold.spec.sources import is_trained_on
from pinfold.store.documents import Document
from pinfold.store.location import Location


@dataclass(frozen=True, eq=False)
class Transcripts:
    """Whole chats, packed into rows. `members` has each row's in turn, from its offset."""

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

    def describe(self) -> Document:
        counts = self.chats.describe()
        padding = 1 - counts["tokens"] / (self.rows * self.seq_len)
        return counts | {"rows": self.rows, "padding": round(padding, 4)}


def prepare_chats(
    run: Run, sft: Sft, splits: list[str], digests: Mapping[str, str], cache: TokenCache
) -> dict[str, Transcripts]:
    found = {split: read_split(run, split, digests, "chat", cache) for split in splits}
    if sft.holdout:
        found["train"], found["validation"] = hold_out(run, found["train"], sft.holdout, "chat")
    for trained, held_out in itertools.product(
        filter(is_trained_on, found), found.keys() & {"validation"}
    ):
        require_apart(run, found[trained], found[held_out], "chat")
    return {
        split: Transcripts.packed(chats, run.train.seq_len, run.data.packing)
        for split, chats in found.items()
    }

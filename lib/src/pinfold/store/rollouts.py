"""The samples that a run was trained on, kept in its folder as one JSON-lines file per batch."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypedDict, cast

from pinfold.store.documents import damaged
from pinfold.store.location import Location

_NAME = re.compile(r"step-(\d+)\.jsonl")
_BYTES_PER_TOKEN = 16
"""About what a token takes in a row at most, as its text and its id."""


class RolloutRow(TypedDict):
    step: int
    """The first step that was taken on the sample."""
    group: int
    """The place of the sample's prompt in its batch."""
    row: int
    """The number of the prompt's row in its source, counted from 1."""
    prompt: str
    text: str
    """The model's last turn, which is what the rewards got."""
    transcript: str | None
    """If there were several turns, all that follows the prompt, with its special tokens."""
    tokens: list[int]
    """The ids that the model wrote, which are those that it is trained on."""
    turns: int
    is_cut: bool
    reward: float
    rewards: dict[str, float]
    """Each of several rewards before its weight, by name."""
    advantage: float
    """The mean advantage of the sample's tokens."""


@dataclass(frozen=True)
class RolloutShelf:
    run_folder: Location

    @staticmethod
    def allowance(batch: int, batches: int, most_mib: float, group_tokens: int) -> int:
        """Return the bytes that one batch of a run may take, so that all stay within the limit.

        Batches have equal shares. If a share could not hold one group, some batches get none.
        """
        most_bytes = most_mib * 2**20
        stride = math.ceil(batches / max(1, most_bytes // (_BYTES_PER_TOKEN * group_tokens)))
        # Counted back from the last batch, which is the one that people read first.
        is_kept = (batches - 1 - batch) % stride == 0
        return int(most_bytes / math.ceil(batches / stride)) if is_kept else 0

    def write(self, step: int, rows: Iterable[RolloutRow], most_bytes: int) -> None:
        """Store the first rows that fit."""
        content = bytearray()
        for row in rows if most_bytes else ():
            line = json.dumps(row, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"
            if len(content) + len(line) > most_bytes:
                break
            content += line
        if content:
            self._file(step).write(bytes(content))

    def steps(self) -> list[int]:
        names = (self.run_folder / "rollouts").names()
        return sorted(int(match[1]) for match in map(_NAME.fullmatch, names) if match)

    def read(self, step: int) -> list[RolloutRow]:
        try:
            rows = list(map(json.loads, self._file(step).read().splitlines()))
        except ValueError:
            rows = [None]
        if not all(isinstance(r, dict) and r.keys() >= RolloutRow.__required_keys__ for r in rows):
            fix = "Restore it from a backup, or delete it: training does not read it."
            raise damaged(self._file(step), "a line is not a rollout", fix)
        return cast(list[RolloutRow], rows)

    def rewind(self, last_step: int) -> None:
        """Delete the rollouts of later steps, which are about to be taken again."""
        for step in self.steps():
            if step > last_step:
                self._file(step).remove()

    def _file(self, step: int) -> Location:
        return self.run_folder / "rollouts" / f"step-{step:06}.jsonl"

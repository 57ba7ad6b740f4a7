"""A batch of episodes as the arrays that are trained on, and as the bytes of a checkpoint."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pinfold.data.tokens.questions import Option
from pinfold.objectives.rl.episodes import Episode
from pinfold.objectives.rl.spec import Rl
from pinfold.objectives.tokenwise import TokenBatch

_COLUMN = "column."


@dataclass(frozen=True)
class SampledBatch:
    """A batch that the next steps may use again."""

    key: str
    """A digest of the batch's number, and of the settings under which it was sampled."""
    tokens: TokenBatch
    metrics: dict[str, float]
    """The metrics that are the same for all of its steps."""

    def to_bytes(self) -> bytes:
        sequences = self.tokens.sequences
        arrays: dict[str, Any] = {
            "header": np.array(json.dumps([self.key, self.metrics])),
            "ends": np.cumsum([len(sequence.tokens) for sequence in sequences]),
            "tokens": np.concatenate([sequence.tokens for sequence in sequences]),
            "scored": np.concatenate([sequence.scored for sequence in sequences]),
            **{_COLUMN + name: column for name, column in self.tokens.columns.items()},
        }
        np.savez(content := io.BytesIO(), **arrays)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content)) as stored:
            key, metrics = json.loads(stored["header"].item())
            parts = (np.split(stored[name], stored["ends"][:-1]) for name in ("tokens", "scored"))
            sequences = list(map(Option, *parts))
            names = [name for name in stored.files if name.startswith(_COLUMN)]
            columns = {name.removeprefix(_COLUMN): stored[name] for name in names}
        return cls(key, TokenBatch(sequences, columns), metrics)


def loss_weights(episodes: Sequence[Episode], rl: Rl) -> Any:
    """Return each token's share of the loss of a whole batch."""
    lengths = np.array([len(episode.own_tokens) for episode in episodes])
    counts = np.array([not (rl.mask_cut and episode.is_cut) for episode in episodes])
    divisors = {
        "sample": lengths * len(episodes),
        "token": max(1, lengths[counts].sum()),
        "fixed": rl.max_tokens * len(episodes),
    }
    return np.repeat(counts / divisors[rl.variant.average], lengths)

"""An objective's metrics of scored sequences, computed on the host in float64."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfold.data.tokens.questions import Question
from pinfold.objectives.arrays import Sequences
from pinfold.objectives.base import SequenceObjective
from pinfold.objectives.numpy_ops import NUMPY_OPS


def reply_lengths(examples: Iterable[Question]) -> NDArray[np.float32]:
    """Return the number of scored tokens in each reply of each example."""
    counts = [[option.scored.sum() for option in example.options] for example in examples]
    return np.array(counts, np.float32)


def mean_metrics(
    objective: SequenceObjective, prefix: str, policy: Any, reference: Any, lengths: Any
) -> dict[str, float]:
    """Return the mean of each metric over some examples. `reference` may be None."""
    policy, reference, lengths = (
        None if values is None else np.asarray(values, np.float64)
        for values in (policy, reference, lengths)
    )
    with np.errstate(invalid="ignore"):
        metrics = objective.sequence_metrics(Sequences(policy, reference, lengths, {}, NUMPY_OPS))
        return {f"{prefix}/{name}": float(values.mean()) for name, values in metrics.items()}

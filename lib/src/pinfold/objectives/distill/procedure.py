"""A step of distillation on a fixed corpus: text or chats, with the teacher's likeliest tokens."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import Address, Order
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.arrays import Array
from pinfold.objectives.distill.spec import Distill
from pinfold.objectives.distill.targets import TeacherTargets
from pinfold.objectives.tokenwise import (
    CANDIDATES,
    WEIGHTS,
    Learner,
    Predictions,
    Procedure,
    TokenBatch,
)

_LEAST_REST = 1e-6
"""The least probability for the tokens outside the teacher's likeliest. Less is only rounding."""


class Distilling(Procedure):
    def __init__(self, run: Run, learner: Learner) -> None:
        super().__init__(run, learner)
        self._weight = cast(Distill, run.distill).weight
        self._targets = TeacherTargets(run, learner)

    def take_step(self, step: int, data: Prepared) -> dict[str, float]:
        batch = self._batch(data, self._addresses(step, data))
        log_probs = self.learner.add_gradient(batch).log_probs
        cross_entropy = -float(log_probs.sum(dtype=np.float64)) / max(1, len(log_probs))
        return self.learner.update(step) | {"train/text_loss": cross_entropy}

    def token_losses(self, predictions: Predictions) -> Array:
        """Return the student's KL divergence from the teacher, mixed with the cross-entropy.

        All tokens outside the teacher's likeliest count as one. Renormalizing over the likeliest
        instead would push the student to give the others no probability at all.
        """
        ops, teacher = predictions.ops, predictions.columns["teacher"]
        student = predictions.candidate_log_probs
        teacher_rest, student_rest = (
            ops.clip(1 - ops.exp(side).sum(-1), _LEAST_REST, None) for side in (teacher, student)
        )
        divergences = (ops.exp(teacher) * (teacher - student)).sum(-1)
        divergences = divergences + teacher_rest * (ops.log(teacher_rest) - ops.log(student_rest))
        return self._weight * divergences - (1 - self._weight) * predictions.log_probs

    def _addresses(self, step: int, data: Prepared) -> list[Address]:
        order = Order(self.run, {split: packed.rows for split, packed in data.packed.items()})
        size = self.run.train.batch_size
        return list(map(order.at, range((step - 1) * size, step * size)))

    def _batch(self, data: Prepared, addresses: Sequence[Address]) -> TokenBatch:
        sequences, log_probs, ids = self._targets.of(data, addresses)
        weights: Any = np.full(len(ids), 1 / max(1, len(ids)), np.float32)
        return TokenBatch(sequences, {WEIGHTS: weights, CANDIDATES: ids, "teacher": log_probs})

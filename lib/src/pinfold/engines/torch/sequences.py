"""Training a model of transformers on groups of replies that are each scored as a whole.

A batch has one row for each reply, and the rows of a group are together. It is told from a batch of
plain text by its `lengths`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import PADDING_SEGMENT, row_at, spread_rows
from pinfold.data.tokens.questions import Questions
from pinfold.engines.references import ReferenceScores
from pinfold.engines.sequence_metrics import mean_metrics, reply_lengths
from pinfold.engines.torch import devices
from pinfold.engines.torch.batches import Batch, one_a_row
from pinfold.engines.torch.decoder import Decoder
from pinfold.engines.torch.language import Gathered
from pinfold.engines.torch.losses import TORCH_OPS
from pinfold.engines.torch.reference import ReferenceEngine
from pinfold.objectives.arrays import Sequences
from pinfold.objectives.terms import TERM
from pinfold.store.records import EngineSetup


class SequenceEngine(ReferenceEngine):
    @property
    def _group_size(self) -> int:
        return self._run.objective_settings.replies_per_example

    def evaluate(self, data: Prepared) -> dict[str, float]:
        if not (examples := data.questions.get("validation")):
            return super().evaluate(data)
        rows = spread_rows(examples.rows, self._run.train.eval_rows)
        reference = self._references.of(data, "validation", rows)
        scored = [
            (log_probs, reply_lengths([example])[0])
            for example, log_probs in self._score(self.model, examples, rows)
        ]
        policy, lengths = map(np.array, zip(*scored, strict=True))
        policy_tensor, reference_tensor, length_tensor = (
            None
            if values is None
            else torch.tensor(values, dtype=torch.float32, device=self._device)
            for values in (policy, reference, lengths)
        )
        parameters = Gathered(self.model.inner)
        with torch.no_grad():
            losses, terms = self._objective.sequence_losses(
                Sequences(policy_tensor, reference_tensor, length_tensor, parameters, TORCH_OPS)
            )
        means = {
            f"eval/{name}": float(torch.as_tensor(values).float().mean())
            for name, values in {"loss": losses, **terms}.items()
        }
        metrics = mean_metrics(self._objective, "eval", policy, reference, lengths)
        return means | metrics | super().evaluate(data)

    def _step_metrics(
        self, read: Callable[[], dict[str, float]], speed: dict[str, float]
    ) -> dict[str, float]:
        metrics = read() | speed
        return {"tokens": round(metrics.pop("train/tokens") * self._run.train.batch_size)} | metrics

    def _microbatches(self, data: Prepared, steps: Iterable[int]) -> Iterator[Batch]:
        run, examples = self._run, data.questions["train"]
        cached = self._references.for_training(data)
        for start in itertools.chain.from_iterable(map(self._batches.places, steps)):
            places = range(start, start + self._batches.microbatch)
            numbers = [row_at(examples.rows, run.data.seed or 0, place) for place in places]
            groups = examples.read(numbers)
            batch = one_a_row([option for group in groups for option in group.options])
            if run.objective_settings.has_reference:
                is_live = cached is None
                scores = (
                    self._log_probs(self._reference_model, batch) if is_live else cached[numbers]
                )
                batch["reference"] = torch.tensor(scores).flatten()
            yield batch | {"lengths": torch.tensor(reply_lengths(groups)).flatten()}

    def _pieces(self, batch: Batch) -> list[Batch]:
        return [batch] if "lengths" in batch else super()._pieces(batch)

    def _weight(self, batch: Batch) -> float:
        return len(batch["lengths"]) / self._group_size

    def _loss(self, model: Decoder, batch: Batch) -> Batch:
        if "lengths" not in batch:  # A batch of plain text, from data.texts.
            return super()._loss(model, batch)
        log_probs, aux = model.log_probs(batch, with_aux=True)
        policy = log_probs.view(-1, self._group_size)
        lengths = model.placed(batch["lengths"]).view_as(policy)
        reference = (
            model.placed(batch["reference"]).view_as(policy) if "reference" in batch else None
        )
        losses, terms = self._objective.sequence_losses(
            Sequences(policy, reference, lengths, Gathered(model.inner), TORCH_OPS)
        )
        terms |= {"aux_loss": aux} if aux is not None else {}
        losses = losses + terms.get(TERM, 0) + model.aux_weight * terms.get("aux_loss", 0)
        wide_reference = None if reference is None else reference.double()
        metrics = self._objective.sequence_metrics(
            Sequences(policy.detach().double(), wide_reference, lengths.double(), {}, TORCH_OPS)
        )
        per_group = {"loss": losses} | metrics | terms
        sums = {
            name: (values * torch.ones_like(losses)).sum() for name, values in per_group.items()
        }
        return sums | {"loss": losses.sum(), "tokens": (batch["segments"] != PADDING_SEGMENT).sum()}

    @functools.cached_property
    def _references(self) -> ReferenceScores:
        def score(examples: Questions, rows: Sequence[int]) -> Any:
            scored = self._score(self._reference_model, examples, rows)
            return np.array([log_probs for _, log_probs in scored], np.float32)

        def rounding() -> EngineSetup:
            described = self.describe()
            return described | {"hardware": described["hardware"] | {"peak_flops": None}}

        return ReferenceScores(
            self._run,
            score,
            release=lambda: vars(self).pop("_reference_model", None),
            rounding=rounding,
            rank=self._rank_info.rank,
            from_first_rank=devices.from_first_rank,
        )

"""The objective of preference tuning."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import ClassVar, cast

from pinfold.data.batching.prepare import Prepared, check_vocabulary, prepare
from pinfold.data.formats.records import read_records
from pinfold.objectives.arrays import Array, Sequences
from pinfold.objectives.base import SequenceObjective
from pinfold.objectives.preference.losses import Pairs, dpo
from pinfold.objectives.preference.metrics import pair_metrics
from pinfold.objectives.preference.spec import Dpo
from pinfold.objectives.spec import ObjectiveSettings
from pinfold.spec.errors import InputError, brief
from pinfold.spec.loading import load_function
from pinfold.spec.node import is_reference
from pinfold.spec.paths import why_missing

_METRICS = ("accuracy", "margin_policy", "chosen_reward", "rejected_reward")
_REFERENCE_METRICS = ("loss", "margin_ref")


class Preferences(SequenceObjective):
    """The objective that makes the chosen reply of each pair likelier than the rejected one."""

    settings_class: ClassVar[type[ObjectiveSettings]] = Dpo

    @property
    def settings(self) -> Dpo:
        return cast(Dpo, self.run.dpo)

    def pair_losses(self, pairs: Pairs) -> Array:
        """Return the loss of each pair, by the function that `dpo.loss` names."""
        return self._named_loss(pairs) if self.settings.loss else pairs.losses

    def sequence_losses(self, sequences: Sequences) -> tuple[Array, dict[str, Array]]:
        pairs = self._as_pairs(sequences)
        losses = self.pair_losses(pairs)
        if (shape := getattr(losses, "shape", None)) != pairs.chosen.shape:
            returned = brief(losses) if shape is None else f"an array of the shape {tuple(shape)}"
            name = self.run.get("objective.name") or self.run.get("dpo.loss.function")
            raise InputError(
                f"The loss {name} returned {returned}. Return one loss for each pair, in the shape "
                "of pairs.chosen, and leave their mean to the engine."
            )
        return losses, self.terms(dataclasses.replace(pairs, losses=losses))

    def sequence_metrics(self, sequences: Sequences) -> dict[str, Array]:
        metrics = pair_metrics(sequences, self.settings.beta, self.run.train.compute_type)
        is_dpo = not (self.settings.loss or self.run.objective)
        return {"loss": metrics["dpo_loss"]} | metrics if is_dpo else metrics

    def prepare(self, digests: Mapping[str, str]) -> Prepared:
        # Imported late, because it imports NumPy, which `plan` avoids.
        from pinfold.objectives.preference.batches import prepare_pairs

        check_vocabulary(self.run, self.reads_plain_text)
        pairs = prepare_pairs(self.run, self.settings, digests, self.cache)
        return prepare(self.run, digests, self.cache, pairs)

    @property
    def has_known_length(self) -> bool:
        source = self.run.data.train
        return not is_reference(source.path) or bool(source.pairs)

    @property
    def counts_packed_rows(self) -> bool:
        return bool(self.run.train.epochs and not self.run.data.train.pairs)

    def steps_for(self, rows: int) -> int:
        return self.run.train.steps_for_pairs(rows)

    def defaults(self) -> dict[str, object]:
        changes = super().defaults()
        if loss := self.settings.loss:
            spelled_out = loss.replace(reference_free=not loss.uses_reference or None)
            changes["dpo.loss"] = None if loss.function == "dpo" else spelled_out
        return changes

    def metrics(self) -> list[str]:
        is_scored = self.run.data.validation or self.settings.holdout
        suffixes = [*_METRICS, *(_REFERENCE_METRICS if self.settings.has_reference else ())]
        names = ["loss", *(f"dpo_{name}" for name in suffixes)]
        sides = ("train", "eval") if is_scored else ("train",)
        return ["train/grad_norm", *(f"{side}/{name}" for side in sides for name in names)]

    @functools.cached_property
    def _named_loss(self) -> Callable[[Pairs], Array]:
        return load_function(self.settings.calls["dpo.loss"])

    def _as_pairs(self, sequences: Sequences) -> Pairs:
        policy, reference = sequences.log_probs, sequences.reference_log_probs
        pairs = Pairs(
            chosen=policy[:, 0],
            rejected=policy[:, 1],
            reference_chosen=None if reference is None else reference[:, 0],
            reference_rejected=None if reference is None else reference[:, 1],
            chosen_tokens=sequences.lengths[:, 0],
            rejected_tokens=sequences.lengths[:, 1],
            losses=None,
            beta=self.settings.beta,
            parameters=sequences.parameters,
            ops=sequences.ops,
        )
        return pairs if reference is None else dataclasses.replace(pairs, losses=dpo(pairs))

    def _measure(self, digests: Mapping[str, str]) -> tuple[int, int]:
        pairs, pair_tokens = self._pairs(digests)
        steps = self.run.train.steps_for_pairs(pairs)
        return steps, round(steps * self.run.train.batch_size * pair_tokens)

    def _pairs(self, digests: Mapping[str, str]) -> tuple[int, float]:
        """Return the number of training pairs, and their mean tokens (the limit, if unread)."""
        from pinfold.data.batching.held_out import trained_on
        from pinfold.objectives.preference.batches import training_pairs

        run, source = self.run, self.run.data.train
        most = self.settings.replies_per_example * run.train.seq_len
        if source.is_large or self.cache.is_filled_by_a_job:
            return trained_on(source.pairs or 0, self.settings.holdout), most
        self._require("data.train.path")
        if why_missing(run.data.tokenizer):
            return trained_on(sum(1 for _ in read_records(source)), self.settings.holdout), most
        pairs = training_pairs(run, self.settings, digests, self.cache)
        return pairs.rows, float(pairs.column("tokens").mean())

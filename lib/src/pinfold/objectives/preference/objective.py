"""Direct preference optimization: making a chosen reply likelier than a rejected one."""

from collections.abc import Mapping
from typing import ClassVar, cast

from pinfold.data.batching.prepare import Prepared, check_vocabulary, prepare
from pinfold.data.formats.records import read_records
from pinfold.objectives import Objective
from pinfold.objectives.preference.spec import Dpo
from pinfold.spec.errors import InputError
from pinfold.spec.node import is_reference
from pinfold.spec.paths import why_missing
from pinfold.store.records import Record

_EVALUATIONS = 5
_METRICS = "loss accuracy margin_policy margin_ref chosen_reward rejected_reward"


class Preferences(Objective):
    trainers: ClassVar[dict[str, str]] = {
        "levanter": "pinfold.engines.levanter.dpo:DpoEngine",
        "torch": "pinfold.engines.torch.dpo:DpoEngine",
    }
    reads_plain_text: ClassVar[bool] = False
    options_in_a_row: ClassVar[int] = 2
    has_reference: ClassVar[bool] = True

    @property
    def settings(self) -> Dpo:
        return cast(Dpo, self.run.dpo)

    def prepare(self, digests: Mapping[str, str]) -> Prepared:
        from pinfold.objectives.preference.batches import (
            prepare_pairs,  # With NumPy, which `plan` spares.
        )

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
        train, changes = self.run.train, self._adapter_at("dpo.lora")
        if not (train.eval_every or train.evaluations):
            changes["train.evaluations"] = _EVALUATIONS
        return changes

    def metrics(self) -> list[str]:
        is_scored = self.run.data.validation or self.settings.holdout
        names = ["loss", *(f"dpo_{name}" for name in _METRICS.split())]
        sides = ("train", "eval") if is_scored else ("train",)
        return ["train/grad_norm", *(f"{side}/{name}" for side in sides for name in names)]

    def check_going_on(self, parent: Record, has_same_base: bool) -> None:
        lineage = parent.get("lineage")
        began_with_weights = lineage and lineage.get("load") == "weights"
        has_own_reference = "reference" in parent["inputs"] or began_with_weights
        had_ours = has_same_base and parent["spec"].get("dpo") and not has_own_reference
        if not (self.settings.reference or had_ours):
            raise InputError(
                f"train.init.load=state would go on from {parent['name']} with a reference that it "
                "did not have. Load only the weights, which then become the reference."
            )

    def _measure(self, digests: Mapping[str, str]) -> tuple[int, int]:
        pairs, pair_tokens = self._pairs(digests)
        steps = self.run.train.steps_for_pairs(pairs)
        return steps, round(steps * self.run.train.batch_size * pair_tokens)

    def _pairs(self, digests: Mapping[str, str]) -> tuple[int, float]:
        """With the tokens of one pair: their mean, or their limit if the pairs are not read."""
        from pinfold.data.batching.held_out import trained_on
        from pinfold.objectives.preference.batches import training_pairs

        run, source = self.run, self.run.data.train
        most = self.options_in_a_row * run.train.seq_len
        if source.is_large or self.cache.is_filled_by_a_job:
            return trained_on(source.pairs or 0, self.settings.holdout), most
        self._require("data.train.path")
        if why_missing(run.data.tokenizer):
            return trained_on(sum(1 for _ in read_records(source)), self.settings.holdout), most
        pairs = training_pairs(run, self.settings, digests, self.cache)
        return pairs.rows, float(pairs.column("tokens").mean())

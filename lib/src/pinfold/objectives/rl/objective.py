"""The objective of reinforcement learning, as a launcher sees it. `procedure.py` has its steps."""

from collections.abc import Mapping
from typing import ClassVar, cast

from pinfold.data.batching.prepare import Prepared, check_vocabulary, prepare
from pinfold.data.formats.records import read_records
from pinfold.models import trials
from pinfold.objectives.base import BaseObjective
from pinfold.objectives.rl.spec import Rl
from pinfold.objectives.spec import ObjectiveSettings
from pinfold.spec.node import is_reference

_TRAINING_METRICS = ("loss", "grad_norm", "entropy", "clipped", "sampler_gap")


class Reinforcement(BaseObjective):
    """The objective that makes the samples with the higher rewards of each group likelier."""

    settings_class: ClassVar[type[ObjectiveSettings]] = Rl

    @property
    def settings(self) -> Rl:
        return cast(Rl, self.run.rl)

    @property
    def sharded_splits(self) -> list[str]:
        return self.text_splits

    def prepare(self, digests: Mapping[str, str]) -> Prepared:
        # Imported late, because it imports NumPy, which `plan` avoids.
        from pinfold.objectives.rl.prompts import prepare_prompts

        check_vocabulary(self.run, self.reads_plain_text)
        return prepare(self.run, digests, self.cache, prepare_prompts(self.run, digests))

    def try_functions(self, digests: Mapping[str, str]) -> None:
        rl, data = self.settings, self.run.data
        if rl.named_rewards or rl.rollout:
            rows = [digests["train"], digests["tokenizer"], data.train.layout, data.chat_template]
            deciding = [rl.to_dict(), rows, self.run.train.seq_len]
            trial = "pinfold.objectives.rl.trial:try_functions"
            trials.check_functions(self.run, trial, deciding, f"The run {self.run.label}")

    @property
    def has_known_length(self) -> bool:
        return not (self.run.train.epochs and is_reference(self.run.data.train.path))

    def defaults(self) -> dict[str, object]:
        changes = super().defaults()
        # A setting that repeats its loss's own is left out, so that the run has one id.
        unset = dict.fromkeys(self.settings.variant._fields)
        usual = self.settings.replace(**unset).variant._asdict()
        return changes | {f"rl.{n}": None for n in usual if self.settings.get(n) == usual[n]}

    def metrics(self) -> list[str]:
        rl, names = self.settings, ["length", "cut", *reward_metrics(self.settings).values()]
        names += ["reward", "equal_groups"] if rl.named_rewards else []
        names += ["kl"] if rl.has_reference else []
        names += ["teacher_kl"] if self.run.distill else []
        scored = [f"eval/{name}" for name in names if self.run.data.validation or rl.holdout]
        return [*(f"train/{name}" for name in (*_TRAINING_METRICS, *names)), *scored]

    def _measure(self, digests: Mapping[str, str]) -> tuple[int, int]:
        """Return the steps, and the most tokens that they can take."""
        train, rl = self.run.train, self.settings
        steps = train.steps_for(self._prompts()) * rl.updates if train.epochs else train.total_steps
        return steps, steps * train.tokens_per_step * rl.group_size

    def _prompts(self) -> int:
        from pinfold.data.batching.held_out import trained_on

        self._require("data.train.path")
        count = sum(1 for _ in read_records(self.run.data.train, has_plain_text=True))
        return max(1, trained_on(count, self.settings.holdout))


def reward_metrics(rl: Rl) -> dict[str, str]:
    """Return the name under which each of several rewards is logged, by its setting."""
    return {f"rl.rewards.{name}": f"{name}_reward" for name in rl.rewards or ()}

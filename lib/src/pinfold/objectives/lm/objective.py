"""The objective of language modelling."""

from collections.abc import Mapping
from typing import ClassVar

from pinfold.data.batching.prepare import Prepared, prepare, prepare_split
from pinfold.data.batching.raw import open_examples
from pinfold.objectives.base import TokenObjective
from pinfold.objectives.lm.spec import Text
from pinfold.objectives.spec import ObjectiveSettings
from pinfold.spec.node import is_reference


class LanguageModelling(TokenObjective):
    """The objective that predicts each next token of packed documents."""

    settings_class: ClassVar[type[ObjectiveSettings]] = Text

    def prepare(self, digests: Mapping[str, str]) -> Prepared:
        return prepare(self.run, digests, self.cache)

    @property
    def has_known_length(self) -> bool:
        data = self.run.data
        is_read = self.run.train.epochs and not data.train.tokens
        return not (is_read and (is_reference(data.train.path) or is_reference(data.tokenizer)))

    def _measure(self, digests: Mapping[str, str]) -> tuple[int, int]:
        train = self.run.train
        steps = train.steps_for(self._rows(digests)) if train.epochs else train.total_steps
        return steps, steps * train.tokens_per_step

    def _rows(self, digests: Mapping[str, str]) -> int:
        run = self.run
        # A declared size gives the rows that it would fill with no padding.
        if declared := run.data.train.tokens:
            return -(-declared // run.train.seq_len)
        self._require("data.train.path", "data.tokenizer")
        if run.torch and run.data.train.raw:
            return len(open_examples(run, run.torch.load(), "train"))
        return prepare_split(run, "train", digests, self.cache).rows

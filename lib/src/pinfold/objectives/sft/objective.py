"""The objective of supervised fine-tuning."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, cast

from pinfold.data.batching.prepare import Prepared, check_vocabulary, prepare
from pinfold.objectives.lm.objective import LanguageModelling
from pinfold.objectives.sft.spec import Sft
from pinfold.objectives.spec import ObjectiveSettings

if TYPE_CHECKING:
    from pinfold.data.batching.transcripts import Transcripts


class FineTuning(LanguageModelling):
    """The objective that predicts the replies of packed chats."""

    settings_class: ClassVar[type[ObjectiveSettings]] = Sft

    @property
    def settings(self) -> Sft:
        return cast(Sft, self.run.sft)

    def prepare(self, digests: Mapping[str, str]) -> Prepared:
        check_vocabulary(self.run, self.reads_plain_text)
        return prepare(self.run, digests, self.cache, chats=self._chats(self.own_splits, digests))

    def metrics(self) -> list[str]:
        return [*super().metrics(), *(["eval/loss"] if self.settings.holdout else [])]

    def _rows(self, digests: Mapping[str, str]) -> int:
        self._require("data.train.path", "data.tokenizer")
        return self._chats(["train"], digests)["train"].rows

    def _chats(self, splits: list[str], digests: Mapping[str, str]) -> dict[str, "Transcripts"]:
        from pinfold.objectives.sft.batches import prepare_chats

        return prepare_chats(self.run, self.settings, splits, digests, self.cache)

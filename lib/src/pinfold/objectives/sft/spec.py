"""The settings of supervised fine-tuning on chats."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pinfold.objectives.spec import Layout, ObjectiveSettings
from pinfold.spec.errors import InputError


class Sft(ObjectiveSettings):
    """The settings under which `data.train` and `data.validation` are chats, scored on replies."""

    section = "sft"
    objective: ClassVar[str] = "sft"
    layout: ClassVar[Layout] = "chats"
    scoring_settings = ("sft.holdout", "sft.replies", "data.chat_template", "train.seq_len")

    replies: Literal["all", "last"] = "all"
    long_transcripts: Literal["drop", "refuse"] = "drop"
    """What to do with a chat of more than `train.seq_len` tokens."""

    @property
    def row_settings(self) -> dict[str, object]:
        chat_settings = {"replies": self.replies, "long_transcripts": self.long_transcripts}
        return super().row_settings | chat_settings

    @property
    def refusing_setting(self) -> str | None:
        return "sft.long_transcripts" if self.long_transcripts == "refuse" else None

    def check_run(self, run: Any) -> None:
        if run.data.long_documents != "split" and not run.data.texts:
            raise InputError(
                "data.long_documents is for text, and not for chats: see sft.long_transcripts."
            )
        if run.data.packing == "chunks":
            raise InputError(
                "Chats are never cut or joined. Set data.packing to best_fit or in_order."
            )

    def unused_settings(self, run: Any) -> Iterator[tuple[str, str]]:
        yield from super().unused_settings(run)
        yield "does not apply to SFT", "train.count_padding"

"""The settings of distillation."""

from collections.abc import Iterator
from typing import Annotated, Any

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Positive, Range, Use
from pinfold.spec.paths import check_path


class Distill(Spec):
    """A teacher to learn from: on the run's text or chats, or with `rl` on its own samples."""

    section = "distill"
    shorthand = "teacher"

    teacher: Annotated[str, Use.MODEL]
    """A node, a Hugging Face folder or `hf://OWNER/MODEL@COMMIT`, with the run's tokenizer."""
    weight: Positive = 1.0
    """The teacher's share of the loss, of which the rest is the cross-entropy of the data.

    With `rl`, it is the factor on the teacher's part of each token's advantage.
    """
    top_k: Annotated[int, Range(at_least=1, at_most=1024)] = 32
    """How many of the teacher's likeliest tokens are kept at each place of a corpus."""

    def _check(self) -> None:
        check_path(self.teacher, "distill.teacher")

    def check_run(self, run: Any) -> None:
        if run.dpo:
            raise InputError("distill is for text, chats or rl, and not for pairs. Unset one.")
        if self.weight > 1 and not run.rl:
            raise InputError(
                f"distill.weight is the teacher's share of the loss, so it cannot be "
                f"{self.weight}. Set it to at most 1."
            )

    def unused_settings(self, run: Any) -> Iterator[tuple[str, str]]:
        if run.rl:
            yield "does not apply to rl, whose teacher scores the sampled tokens", "distill.top_k"

"""Where a run's text comes from, and how it becomes rows of tokens."""

import functools
from typing import Annotated, Literal

from pinfold.nodes.train.spec.functions import Transform
from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Fraction, Seed, Use
from pinfold.spec.paths import check_path
from pinfold.spec.sources import Source


class Data(Spec):
    section = "data"

    train: Source
    validation: Source | None = None
    mixture: dict[str, Source] | None = None
    """More sources to train on beside `train`, by name."""
    texts: dict[str, Source] | None = None
    """Sets on which each evaluation also reports the language-model loss."""
    tasks: dict[str, Source] | None = None
    """Multiple-choice tasks for each evaluation, each named `TASK` or `GROUP/TASK`."""
    tokenizer: Annotated[str, Use.MODEL] = ""
    """A folder with `tokenizer.json` and `tokenizer_config.json`, or `hf://OWNER/MODEL@COMMIT`.
    Raw data has none."""
    chat_template: str | None = None
    """A chat template's Jinja text, in place of the tokenizer's own. The export carries it."""
    special_tokens: tuple[str, ...] | None = None
    """New special tokens. The embeddings grow to hold them, and the export carries them."""
    transform: Transform | None = None
    packing: Literal["best_fit", "in_order", "chunks"] = "best_fit"
    """How documents are packed into rows.

    `in_order` starts a new row when the next document does not fit, so it pads more. `chunks` cuts
    the joined documents every `seq_len` tokens, and attention crosses documents.
    """
    long_documents: Literal["split", "refuse"] = "split"
    seed: Seed | None = None
    """The seed that orders the rows. Default: `train.seed`."""
    max_unknown: Fraction = 0.01
    """The largest share of tokens that the tokenizer may not know."""
    max_dropped: Annotated[Fraction, Use.NOT_IN_ID] = 0.2
    """The largest share of chats or pairs that may be dropped as too long, cut off, or holding
    special tokens. It is not in the id."""
    allow_overlap: bool = False
    """Whether to accept validation documents that are also in the training data."""

    def _check(self) -> None:
        if self.tokenizer or not self.train.raw:
            check_path(self.tokenizer, "data.tokenizer")
        for split, source in self.sources.items():
            if source.raw == bool(self.tokenizer):
                raise InputError(
                    f"Text needs data.tokenizer, and raw data has none. Set data.{split}.raw="
                    f"{str(not self.tokenizer).lower()}, or change data.tokenizer."
                )
        if self.chat_template is not None and "{" not in self.chat_template:
            raise InputError(
                "data.chat_template must be a template's Jinja text. For a file, write "
                '--set data.chat_template="$(cat FILE)".'
            )
        if not all(map(str.strip, self.special_tokens or ())):
            raise InputError("data.special_tokens holds a blank one. Remove it.")
        for split, source in self.sources.items():
            if source.weight and not (self.mixture and is_trained_on(split)):
                raise InputError(
                    f"data.{split}.weight would be ignored: only data.train and data.mixture have "
                    "weights, and only if there is a mixture."
                )
        groups = {split.partition("/")[0] for split in self.sources if "/" in split}
        if clash := min(groups & set(self.sources), default=None):
            raise InputError(f"data.{clash} is both a source and a group. Rename one.")

    @functools.cached_property
    def sources(self) -> dict[str, Source]:
        """The sources by split. A split is a setting's path within `data`, such as `texts.news`."""
        return self.sections(Source)


def is_trained_on(split: str) -> bool:
    return split == "train" or split.startswith("mixture.")

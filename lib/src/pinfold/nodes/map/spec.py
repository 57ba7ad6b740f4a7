"""The nodes that work on a source's rows."""

from typing import Annotated, ClassVar

from pinfold.nodes.function.spec import Artifact
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Count, Range
from pinfold.spec.sources import Source

_FOR_TRAINING = ("tokens", "max_tokens", "pairs", "weight", "raw")
_FOR_SETS = ("ignore", "fields", "count_from")
_BYTES = 256


def check_plain_source(owner: str, setting: str, source: Source, is_a_set: bool) -> None:
    """Refuse the settings of a source that a node other than a run would ignore."""
    for name in _FOR_TRAINING:
        if source.get(name):
            raise InputError(f"{owner}: {setting}.{name} is only for a run's data. Unset it.")
    for name in () if is_a_set else _FOR_SETS:
        if source.get(name) is not None:
            raise InputError(
                f"{owner}: {setting}.{name} is only for questions, prompts and chats. Unset it."
            )


class _OnRows(Artifact):
    reads_a_set: ClassVar[bool] = False
    """If true, the step's source holds prompts, which are read as an evaluation reads them."""

    source: Source

    def _check(self) -> None:
        super()._check()
        for setting, source in self.sources.items():
            check_plain_source(self.name, setting, source, self.reads_a_set or setting != "source")


class Map(_OnRows):
    """The rows that `function(rows, **inputs, **options)` yields for each file of a source."""

    action: ClassVar[str] = "map"
    first_parameter: ClassVar[str] = "the rows"
    follows_file_names: ClassVar[bool] = True

    split: bool = False
    """The function treats each row by itself, so a large file may go to it in several parts."""
    part_bytes: Count | None = None
    """With `split`, about the size of a part. Default: 32 MiB. Lower it for a slow function."""

    def _check(self) -> None:
        super()._check()
        if self.part_bytes and not self.split:
            raise InputError(f"{self.name}: part_bytes goes with split=True.")


class Decontaminate(Map):
    """A source without the documents that share a run of words with an evaluation set."""

    function: str = "pinfold.nodes.map.work.decontaminate:decontaminate"
    split: bool = True
    against: dict[str, Source]
    """The evaluation sets, by name. All text in their rows counts."""
    words: Count = 12

    def _check(self) -> None:
        if not self.against:
            raise InputError(f"{self.name} needs at least one evaluation set in against.")
        super()._check()

    @property
    def arguments(self) -> dict[str, object]:
        return {"column": self.source.column, "against": self.against, "words": self.words}


class Deduplicate(Map):
    """A source with only the first of the documents that are nearly the same."""

    action: ClassVar[str] = "deduplicate"
    first_parameter: ClassVar[str] = "the texts"

    function: str = "pinfold.nodes.map.work.minhash:band_hashes"
    split: bool = True
    shingle_words: Count = 5
    bands: Annotated[int, Range(at_least=1, at_most=256)] = 14
    hashes_per_band: Annotated[int, Range(at_least=1, at_most=64)] = 8

    @property
    def arguments(self) -> dict[str, object]:
        return {"settings": self}


class TrainTokenizer(_OnRows):
    """A byte-level BPE tokenizer, learnt from a source, in Hugging Face's format."""

    function: str = "pinfold.nodes.tokenizer.work:train_tokenizer"
    vocab_size: Annotated[int, Range(at_least=1, at_most=2**22)]
    """With the special tokens."""
    pad_token: str | None = "<pad>"
    eos_token: str = "<eos>"
    bos_token: str | None = None
    """If set, it opens every document."""
    special_tokens: tuple[str, ...] = ()
    """Further ones, such as those of a chat template."""
    chat_template: str | None = None
    max_characters: Count = 2**30
    """Of the text that it learns from. They are spread over the source's files."""

    def _check(self) -> None:
        super()._check()
        for token in (token for token in self.all_special_tokens if len(token.strip()) < 2):
            raise InputError(f"{self.name}: a special token needs two characters: {brief(token)}.")
        if self.vocab_size < (least := _BYTES + len(self.all_special_tokens)):
            raise InputError(
                f"{self.name}: vocab_size must be at least {least}, for the {_BYTES} bytes and the "
                "special tokens."
            )
        if self.chat_template is not None and "{" not in self.chat_template:
            raise InputError(
                f"{self.name}: chat_template must be Jinja text, and not a file's name."
            )

    @property
    def all_special_tokens(self) -> list[str]:
        """In the order of their ids."""
        named = (self.pad_token, self.eos_token, self.bos_token)
        return list(dict.fromkeys(t for t in (*named, *self.special_tokens) if t is not None))

    @property
    def arguments(self) -> dict[str, object]:
        return {"settings": self}

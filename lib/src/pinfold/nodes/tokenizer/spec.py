"""The settings of a tokenizer that is learnt from a source."""

from typing import Annotated

from pinfold.nodes.function.spec import RowArtifact
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Count, Range

_BYTE_TOKENS = 256


class TrainTokenizer(RowArtifact):
    """A byte-level BPE tokenizer, learnt from a source, in Hugging Face's format."""

    function: str = "pinfold.nodes.tokenizer.work:train_tokenizer"
    vocab_size: Annotated[int, Range(at_least=1, at_most=2**22)]
    """The size of the vocabulary, including the special tokens."""
    pad_token: str | None = "<pad>"
    eos_token: str = "<eos>"
    bos_token: str | None = None
    """The token that opens every document, if there is one."""
    special_tokens: tuple[str, ...] = ()
    """Further special tokens, such as those of a chat template."""
    chat_template: str | None = None
    max_characters: Count = 2**30
    """The most characters of text to learn from, which are spread over the source's files."""

    def _check(self) -> None:
        super()._check()
        for token in self.all_special_tokens:
            if len(token.strip()) < 2:
                raise InputError(
                    f"{self.name}: a special token needs two characters: {brief(token)}."
                )
        if self.vocab_size < (least := _BYTE_TOKENS + len(self.all_special_tokens)):
            raise InputError(
                f"{self.name}: vocab_size must be at least {least}, for the {_BYTE_TOKENS} "
                "bytes and the special tokens."
            )
        if self.chat_template is not None and "{" not in self.chat_template:
            raise InputError(
                f"{self.name}: chat_template must be Jinja text, and not a file's name."
            )

    @property
    def all_special_tokens(self) -> list[str]:
        """All special tokens, in the order of their ids."""
        named = (self.pad_token, self.eos_token, self.bos_token)
        return list(dict.fromkeys(t for t in (*named, *self.special_tokens) if t is not None))

    @property
    def arguments(self) -> dict[str, object]:
        return {"settings": self}

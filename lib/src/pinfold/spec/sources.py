"""A source of rows: where its files are, and how they are read."""

import re
from typing import Annotated, Literal

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Count, Positive, Range, Use
from pinfold.spec.paths import check_path, is_url

_ZeroOrOne = Annotated[int, Range(at_least=0, at_most=1)]


class Source(Spec):
    """Rows in a file, folder, glob or fsspec URL: Parquet, Arrow, JSON, CSV, TSV or text."""

    shorthand = "path"
    alternatives = (("path", "tokens", "pairs", "sha256"),)

    path: Annotated[str, Use.PATH]
    """The files' path, from the experiment's folder or, on the command line, the current one."""
    format: Literal["parquet", "arrow", "jsonl", "json", "csv", "tsv", "text"] | None = None
    """The format of all the source's files. Default: what each file's name says."""
    column: str = "text"
    """The column that holds the document, in every format but text."""
    text_unit: Literal["line", "paragraph", "file"] = "line"
    """What one document is, in a text file."""
    tokens: Annotated[Count | None, Use.NOT_IN_ID] = None
    """The size without end-of-document tokens, so that planning reads nothing. It is checked."""
    max_tokens: Count | None = None
    """A limit: only the first documents, up to this many tokens, are tokenized and used."""
    pairs: Annotated[Count | None, Use.NOT_IN_ID] = None
    """The number of preference pairs that are kept. Like `tokens`, it spares planning a read."""
    sha256: Annotated[str | None, Use.NOT_IN_ID] = None
    """The digest of the content, as `record.json` gives it. It is checked."""
    weight: Positive | None = None
    """The source's relative share of the rows of a mixture. Default: 1."""
    raw: bool = False
    """Whether a torch task reads the files itself. They count by their names and content."""
    all_files: Annotated[bool, Use.NOT_IN_ID] = False
    """Whether to read even the files that look stray: another format or split, or a copy."""
    ignore: tuple[str, ...] | None = None
    """Fields of a chat, a pair or a task to leave out. `reasoning` covers all of it."""
    columns: Annotated[tuple[str, ...] | None, Use.IN_ID_IF_SET] = None
    """The names of the columns of a CSV or TSV that has no header."""
    fields: Annotated[dict[str, str] | None, Use.IN_ID_IF_SET] = None
    """Maps a usual field of a set, such as `question`, to the file's own. `a+b` joins two."""
    count_from: Annotated[_ZeroOrOne | None, Use.IN_ID_IF_SET] = None
    """The number by which a task's answers name the first choice."""

    def _check(self) -> None:
        check_path(self.path, "A data path")
        if self.sha256 is not None and not re.fullmatch("[0-9a-f]{64}", self.sha256):
            raise InputError(f"The sha256 of {self.path} must be 64 lower-case hex digits.")
        if self.tokens and self.max_tokens:
            raise InputError(
                f"{self.path} has both tokens, the size of all of it, and max_tokens, which takes "
                "a part. Set one to none."
            )
        if self.raw and self.format:
            raise InputError(f"{self.path} is raw, so its format would be ignored. Unset it.")
        if self.columns and not all(map(str.strip, self.columns)):
            raise InputError(f"The columns of {self.path} hold a blank name. Name each one.")

    def __hash__(self) -> int:
        """Hash a source by its path, since `fields` is a dict. Planning caches by source."""
        return hash(self.path)

    @property
    def ignored(self) -> frozenset[str]:
        """The names in `ignore`, in lower case."""
        return frozenset(name.strip().lower() for name in self.ignore or ())

    @property
    def layout(self) -> list[object]:
        """The settings that decide how the rows of a set are read, for the key of a cache."""
        return [self.ignore, self.columns, self.fields, self.count_from]

    @property
    def is_large(self) -> bool:
        """Whether planning need not read the source: it is remote, and raw or of declared size."""
        return bool(self.tokens or self.max_tokens or self.pairs or self.raw) and is_url(self.path)


_FOR_TRAINING = ("tokens", "max_tokens", "pairs", "weight", "raw")
_FOR_SETS = ("ignore", "fields", "count_from")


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

"""Where a run's text comes from, and how it becomes rows of tokens."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pinfold.nodes.train.spec.functions import Transform
from pinfold.spec.base import Spec
from pinfold.spec.declarations import split_key
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Count, Fraction, Positive, Range, Seed
from pinfold.spec.paths import check_path, is_url

NAMED_SOURCES = ("mixture", "texts", "tasks")
SET_KINDS = ("texts", "pairs", "tasks", "answers", "samples", "benchmarks")
"""Of an evaluation."""


class Source(Spec):
    """Rows in a file, folder, glob or fsspec URL: Parquet, Arrow, JSON, CSV, TSV or text."""

    shorthand = "path"
    alternatives = (("path", "tokens", "pairs", "sha256"),)

    path: str
    """Relative to the experiment's folder; on the command line, to the current one."""
    format: Literal["parquet", "arrow", "jsonl", "json", "csv", "tsv", "text"] | None = None
    """Of all its files. Default: what each one's name says."""
    column: str = "text"
    """Holds the document, in every format but text."""
    text_unit: Literal["line", "paragraph", "file"] = "line"
    """What one document is, in a text file."""
    tokens: Count | None = None
    """The size without end-of-document tokens, so that planning reads nothing. It is checked."""
    max_tokens: Count | None = None
    """Take only the first documents, until they hold this many. The rest are not tokenized."""
    pairs: Count | None = None
    """The same for preference data: how many pairs are kept."""
    sha256: str | None = None
    """The digest of the content, as `record.json` gives it. It is checked."""
    weight: Positive | None = None
    """In a mixture, a source's share of the rows is in proportion to this. Default: 1."""
    raw: bool = False
    """Any files, which a torch task reads itself. They count by their names and content."""
    all_files: bool = False
    """Read every file, though some look stray: another format or split, or a copy."""
    ignore: tuple[str, ...] | None = None
    """Fields of a chat, a pair or a task to leave out. `reasoning` covers all of it."""
    columns: tuple[str, ...] | None = None
    """The names of the columns of a CSV or TSV that has no header."""
    fields: dict[str, str] | None = None
    """Maps a usual field of a set, such as `question`, to the file's own. `a+b` joins two."""
    count_from: Annotated[int, Range(at_least=0, at_most=1)] | None = None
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
        """Remote, and raw or with its size declared, so that it need not be read to plan."""
        return bool(self.tokens or self.max_tokens or self.pairs or self.raw) and is_url(self.path)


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
    tokenizer: str = ""
    """A folder with `tokenizer.json` and `tokenizer_config.json`, or `hf://OWNER/MODEL@COMMIT`.
    Raw data has none."""
    chat_template: str | None = None
    """Jinja text, in place of the tokenizer's own. The export carries it."""
    special_tokens: tuple[str, ...] | None = None
    """New ones. The embeddings grow to hold them, and the export carries them."""
    transform: Transform | None = None
    packing: Literal["best_fit", "in_order", "chunks"] = "best_fit"
    """`in_order` starts a new row when the next document does not fit, so it pads more. `chunks`
    cuts the joined documents every `seq_len` tokens, and attention crosses them."""
    long_documents: Literal["split", "refuse"] = "split"
    seed: Seed | None = None
    """LaunchOptions the rows. Default: `train.seed`."""
    max_unknown: Fraction = 0.01
    """The largest share of tokens that the tokenizer may not know."""
    max_dropped: Fraction = 0.2
    """The largest share of chats or pairs that may be dropped as too long, cut off, or holding
    special tokens. It is not in the id."""
    allow_overlap: bool = False
    """Accept validation documents that are also in training."""

    def _check(self) -> None:
        if self.tokenizer or not self.train.raw:
            check_path(self.tokenizer, "data.tokenizer")
        for split in (
            s for s, source in self.sources.items() if source.raw == bool(self.tokenizer)
        ):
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
        for split in groups & set(self.sources):
            raise InputError(f"data.{split} is both a source and a group. Rename one.")

    @property
    def sources(self) -> dict[str, Source]:
        """By split, which is the setting's path within `data`."""
        return by_split(vars(self))


def by_split(data: Mapping[str, Any]) -> dict[str, Any]:
    """The sources in the fields of a `Data`, or in its JSON from any harness."""
    plain = {split: data[split] for split in ("train", "validation") if data.get(split)}
    return plain | {
        f"{kind}.{name}": source
        for kind in NAMED_SOURCES
        for name, source in (data.get(kind) or {}).items()
    }


def is_trained_on(split: str) -> bool:
    return split == "train" or split.startswith("mixture.")


def sources_in(artifact: Mapping[str, Any]) -> dict[str, Any]:
    """The sources in the fields of a node that is no run, or in its JSON, by setting."""
    found = {"source": artifact["source"]} if "source" in artifact else {}
    for kind in ("against", "texts", "pairs"):
        found |= {f"{kind}.{name}": one for name, one in (artifact.get(kind) or {}).items()}
    for kind in ("tasks", "answers", "samples"):
        for name, one in (artifact.get(kind) or {}).items():
            fields = one if isinstance(one, Mapping) else vars(one)
            found |= {
                f"{kind}.{name}.{f}": fields[f] for f in ("source", "examples") if fields.get(f)
            }
    return found


def folders_in(artifact: Mapping[str, Any]) -> dict[str, str]:
    """The same for its model and its benchmarks, which its function reads where they lie."""
    found = {f"benchmarks.{name}": one for name, one in (artifact.get("benchmarks") or {}).items()}
    return ({"model": artifact["model"]} if "model" in artifact else {}) | found


def is_source_path(setting: str) -> bool:
    """Of a node's locations. An input may be named `path` too."""
    return setting.endswith(".path") and not split_key(setting)[0]

"""Where a run's text comes from, and how it becomes rows of tokens."""

import re
from typing import Literal

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.kinds import Count, Fraction, Seed

_HUB_REVISION = re.compile(r"hf://(datasets/)?[^/@]+/[^/@]+@[0-9a-f]{40}(/|$)")
_URL_CREDENTIAL = re.compile(
    r"://[^/@:]*:(?!\d+/)[^@]*@"  # A password, which may hold slashes; not a port.
    r"|https?://[^/@]+@"  # A token in the user's place.
    r"|://[^?]*\?([^&]*&)*[\w-]*(token|signature|sig|key|secret|password|auth|credential)=",
    re.IGNORECASE,
)


def is_url(path: str) -> bool:
    return "://" in path


def has_revision(path: str) -> bool:
    """Whether a path names Hugging Face files at a commit, which cannot change."""
    return bool(_HUB_REVISION.match(path))


def check_path(path: str, label: str) -> None:
    """Refuse a location that can move under a run, or that would leak a secret into its record."""
    if not path.strip() or "\0" in path:
        raise InputError(f"{label} is not a path. Give a file, a folder or a URL.")
    if typo := re.match(r"(s3|gs|hf|https?):/(?!/)|(s3|gs|hf):///", path, re.IGNORECASE):
        raise InputError(f"{label} starts with {typo[0]}. A URL has exactly two slashes there.")
    if _URL_CREDENTIAL.search(path):
        raise InputError(
            f"{label} holds a credential, which would end up in the run's record. Remove it from "
            "the URL and pass it through the environment or fsspec's configuration."
        )
    # A bucket has no revisions; like any other URL, it counts by the hashes of its files.
    if path.startswith("hf://") and not path.startswith("hf://buckets/") and not has_revision(path):
        raise InputError(
            f"{label} names {path} without a fixed revision. Give all 40 digits of a commit, as "
            "in hf://datasets/OWNER/NAME@COMMIT/data/*.parquet or hf://OWNER/MODEL@COMMIT."
        )


class Source(Spec):
    """Documents in a file, folder, glob or fsspec URL: Parquet, JSON lines or text."""

    shorthand = "path"
    alternatives = (("path", "tokens", "sha256"),)

    path: str
    """Relative to the experiment's folder; on the command line, to the current one."""
    column: str = "text"
    """Holds the document, in Parquet and JSON lines."""
    text_unit: Literal["line", "paragraph", "file"] = "line"
    """What one document is, in a text file."""
    tokens: Count | None = None
    """The size without end-of-document tokens, so that planning reads nothing. It is checked."""
    sha256: str | None = None
    """The digest of the content, as `record.json` gives it. It is checked."""

    def _check(self) -> None:
        check_path(self.path, "A data path")
        if self.sha256 is not None and not re.fullmatch("[0-9a-f]{64}", self.sha256):
            raise InputError(f"The sha256 of {self.path} must be 64 lower-case hex digits.")

    @property
    def is_large(self) -> bool:
        """Remote, and with its size declared so that it need not be read to plan."""
        return bool(self.tokens) and is_url(self.path)


class Data(Spec):
    section = "data"

    train: Source
    validation: Source | None = None
    tokenizer: str
    """A folder with `tokenizer.json` and `tokenizer_config.json`, or `hf://OWNER/MODEL@COMMIT`."""
    packing: Literal["best_fit", "in_order"] = "best_fit"
    """`in_order` starts a new row when the next document does not fit, so it pads more."""
    long_documents: Literal["split", "refuse"] = "split"
    seed: Seed | None = None
    """Orders the rows. Default: `train.seed`."""
    max_unknown: Fraction = 0.01
    """The largest share of tokens that the tokenizer may not know."""
    allow_overlap: bool = False
    """Accept validation documents that are also in training."""

    def _check(self) -> None:
        check_path(self.tokenizer, "data.tokenizer")

    @property
    def sources(self) -> dict[str, Source]:
        return {"train": self.train} | ({"validation": self.validation} if self.validation else {})

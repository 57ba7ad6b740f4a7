"""The paths and URLs that settings hold."""

import os
import re

from pinfold.spec.errors import InputError
from pinfold.spec.field_types import NODE_SCHEME

_MISSING = "missing://"
_MISTYPED_URL = re.compile(r"(s3|gs|hf|https?):/(?!/)|(s3|gs|hf):///", re.IGNORECASE)
_HUB_REVISION = re.compile(r"hf://(datasets/)?[^/@]+/[^/@]+@[0-9a-f]{40}(/|$)")
_URL_CREDENTIAL = re.compile(
    r"://[^/@:]*:(?!\d+/)[^@]*@"  # A password, which may hold slashes; not a port.
    r"|https?://[^/@]+@"  # A token in the user's place.
    r"|://[^?]*\?([^&]*&)*[\w-]*(token|signature|sig|key|secret|password|auth|credential)=",
    re.IGNORECASE,
)


def is_url(path: str) -> bool:
    return "://" in path


def missing(reason: str) -> str:
    """Return a placeholder for a path that the user must supply.

    `plan` works with the placeholder, and `run` stops and gives `reason`.
    """
    return _MISSING + reason


def why_missing(path: str) -> str | None:
    """Return why a placeholder or an unmade node cannot be read, or None for any other path."""
    if path.startswith(NODE_SCHEME):
        return f"It comes from {path.removeprefix(NODE_SCHEME)}, which has not been made."
    return path.removeprefix(_MISSING) if path.startswith(_MISSING) else None


def has_revision(path: str) -> bool:
    """Whether a path names Hugging Face files at a commit, which cannot change."""
    return bool(_HUB_REVISION.match(path))


def check_path(path: str, label: str) -> None:
    """Refuse a location that can move under a run, or that would leak a secret into its record."""
    if why_missing(path):
        return
    if not path.strip() or "\0" in path:
        raise InputError(f"{label} is not a path. Give a file, a folder or a URL.")
    if typo := _MISTYPED_URL.match(path):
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


def from_here(path: str) -> str:
    """Return a URL as it is, and any other path as an absolute one."""
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))

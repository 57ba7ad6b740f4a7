"""How to reach an S3 server."""

import re
from typing import Literal

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError, brief
from pinfold.spec.paths import check_path


class S3(Spec):
    section = "s3"

    endpoint: str | None = None
    node_endpoint: str | None = None
    """The address at which a cluster's nodes reach the server at `endpoint`."""
    addressing: Literal["path", "virtual"] | None = None
    """How URLs name the bucket. Default: `path` with an endpoint, else `virtual`."""
    region: str | None = None

    def _check(self) -> None:
        for name in ("endpoint", "node_endpoint"):
            if (url := getattr(self, name)) is None:
                continue
            check_path(url, f"s3.{name}")
            if not re.fullmatch(r"https?://[^/\s]+/?", url):
                raise InputError(
                    f"s3.{name} must be a server's address with no bucket, such as "
                    f"https://cwobject.com, not {brief(url)}."
                )

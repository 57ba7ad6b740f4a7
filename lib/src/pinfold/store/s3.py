"""One S3 set-up for every client: s3fs, boto3 and TensorStore.

It is kept in environment variables, so that it reaches workers, and commands that take no profile.
"""

import functools
import os
import re
from typing import Any

from pinfold.spec.errors import InputError
from pinfold.spec.s3 import S3
from pinfold.store.outages import deadline

_ENDPOINT, _ADDRESSING, _REGION = "AWS_ENDPOINT_URL", "PINFOLD_S3_ADDRESSING", "AWS_DEFAULT_REGION"
_CHECKSUMS = {"request_checksum_calculation": "when_required"}
"""Many servers refuse the newer checksums, which botocore otherwise adds to every upload."""


def adopt(settings: S3) -> None:
    if settings.endpoint:
        os.environ.pop(f"{_ENDPOINT}_S3", None)
    values = {
        _ENDPOINT: settings.endpoint,
        _ADDRESSING: settings.addressing,
        _REGION: settings.region,
    }
    os.environ.update({name: value for name, value in values.items() if value})


def variables(settings: S3 | None) -> dict[str, str]:
    """Return the environment variables with which a remote worker reaches the same server."""
    endpoint = (settings and settings.node_endpoint) or _endpoint()
    values = {_ENDPOINT: endpoint, _ADDRESSING: _addressing(), _REGION: _region()}
    return {name: value for name, value in values.items() if value}


def bucket_for_nodes(settings: S3 | None, bucket: str) -> tuple[str, str]:
    """Return the bucket's HTTP address and region, for a client that knows none of S3's rules."""
    region = _region() or "us-east-1"
    endpoint = variables(settings).get(_ENDPOINT) or _endpoint_in_aws_files()
    endpoint = (endpoint or f"https://s3.{region}.amazonaws.com").rstrip("/")
    if _addressing() == "virtual":
        return endpoint.replace("://", f"://{bucket}.", 1), region
    return f"{endpoint}/{bucket}", region


def configure_fsspec() -> None:
    """Set fsspec's S3 defaults, which also reach the file systems that other libraries open."""
    import fsspec.config

    from pinfold.store.s3_file_systems import Retrying

    fsspec.register_implementation("s3", Retrying, clobber=True)
    options = fsspec.config.conf.setdefault("s3", {})
    if endpoint := _endpoint():
        options["endpoint_url"] = endpoint
    config = options.setdefault("config_kwargs", {})
    # s3fs or `outages` retries, so botocore must not.
    config.setdefault("retries", {"mode": "standard", "total_max_attempts": 1})
    config.update(_CHECKSUMS)
    options["fixed_upload_size"] = True  # Cloudflare R2 refuses an upload whose parts differ.
    config["http_session_cls"] = _session_with(deadline())
    if addressing := _addressing():
        config["s3"] = {"addressing_style": addressing}
    if region := _region():
        options.setdefault("client_kwargs", {})["region_name"] = region


@functools.cache
def _session_with(seconds: float) -> type:
    """Return an HTTP session class with a timeout on each whole request.

    aiobotocore limits only connecting and reading, so an upload could hang for ever.
    """
    import aiohttp
    from aiobotocore.httpsession import AIOHTTPSession

    class Session(AIOHTTPSession):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            default: Any = vars(self)["_timeout"]
            self._timeout = aiohttp.ClientTimeout(
                total=seconds, sock_connect=default.sock_connect, sock_read=default.sock_read
            )

    return Session


def client(connections: int = 10) -> Any:
    import boto3
    import botocore.config

    config = botocore.config.Config(
        s3={"addressing_style": _addressing() or "auto"},
        max_pool_connections=connections,
        # Its sockets time out when they send, too.
        connect_timeout=min(60, deadline()),
        read_timeout=min(60, deadline()),
        retries={"mode": "standard", "max_attempts": 5},
        **_CHECKSUMS,
    )
    return boto3.Session().client("s3", _region(), endpoint_url=_endpoint(), config=config)


def tensorstore_spec(url: str) -> dict[str, Any]:
    import fsspec.config

    bucket, _, path = url.removeprefix("s3://").partition("/")
    spec: dict[str, Any] = {"driver": "s3", "path": path, "bucket": bucket}
    # An endpoint may also come from fsspec's or AWS's files, which TensorStore does not read.
    endpoint = _endpoint() or fsspec.config.conf.get("s3", {}).get("endpoint_url")
    if endpoint := endpoint or _endpoint_in_aws_files():
        spec |= {"endpoint": endpoint, "aws_region": _region() or "us-east-1"}
        if _addressing() == "virtual":
            spec["endpoint"] = endpoint.replace("://", f"://{spec.pop('bucket')}.", 1)
    return spec


def _endpoint() -> str | None:
    endpoint = os.environ.get(f"{_ENDPOINT}_S3") or os.environ.get(_ENDPOINT)
    if endpoint and not re.match(r"https?://[^/\s]", endpoint):
        raise InputError(f"{_ENDPOINT} must start with http:// or https://.")
    return endpoint.rstrip("/") if endpoint else None


@functools.cache
def _endpoint_in_aws_files() -> str | None:
    endpoint = str(client().meta.endpoint_url)
    return None if endpoint.endswith(".amazonaws.com") else endpoint


def _region() -> str | None:
    return os.environ.get(_REGION) or os.environ.get("AWS_REGION")


def _addressing() -> str | None:
    style = os.environ.get(_ADDRESSING, "").lower()
    if style not in ("", "path", "virtual"):
        raise InputError(f"{_ADDRESSING} cannot be {style!r}. Choose from: path, virtual.")
    return style or ("path" if _endpoint() else None)

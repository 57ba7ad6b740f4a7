"""Levanter's checkpoints, with TensorStore held to the same S3 set-up as every other client."""

from typing import Any

from levanter import tensorstore_serialization
from levanter.checkpoint import load_checkpoint, save_checkpoint

from pinfold.store import outages, s3

__all__ = ["load_checkpoint", "save_checkpoint"]

_RETRY_SECONDS = 2
_levanters_spec = tensorstore_serialization.build_kvstore_spec


def _kvstore_spec(path: str) -> dict[str, Any]:
    if not path.startswith("s3://"):
        return dict(_levanters_spec(path))
    retries = {
        "max_retries": max(1, round(outages.patience() / _RETRY_SECONDS)),
        "initial_delay": "1s",
        "max_delay": f"{_RETRY_SECONDS}s",
    }
    return s3.tensorstore_spec(path) | {"s3_request_retries": retries}


# Levanter's own always puts the bucket in a custom endpoint's host name, and has no hook.
tensorstore_serialization.build_kvstore_spec = _kvstore_spec

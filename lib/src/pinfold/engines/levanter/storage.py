"""Levanter's checkpoints, held to the same S3 set-up and patience as all else in the store."""

from typing import Any

from jax.experimental.array_serialization.serialization import GlobalAsyncCheckpointManager
from levanter import checkpoint, tensorstore_serialization

from pinfold.store import outages, s3

_RETRY_SECONDS, _SAVE_SECONDS = 2, 1800
_levanters_spec = tensorstore_serialization.build_kvstore_spec
_levanters_join = tensorstore_serialization._restore_replica_axis


def save_checkpoint(state: Any, step: int, target: str) -> None:
    # By default a host waits 300 s for the others, which may still be waiting for the store.
    manager = GlobalAsyncCheckpointManager(timeout_secs=round(_SAVE_SECONDS + outages.patience()))
    with outages.patient_s3fs(target):
        checkpoint.save_checkpoint(state, step, target, manager, is_temporary=False)
        manager.wait_until_finished()


def load_checkpoint(shape: Any, source: str, **options: Any) -> Any:
    with outages.patient_s3fs(source):
        return checkpoint.load_checkpoint(shape, source, **options)


def _kvstore_spec(path: str) -> dict[str, Any]:
    theirs = dict(_levanters_spec(path))
    if not path.startswith("s3://"):
        return theirs
    retries = {
        "max_retries": max(1, round(outages.patience() / _RETRY_SECONDS)),
        "initial_delay": "1s",
        "max_delay": f"{_RETRY_SECONDS}s",
    }
    credentials = {key: value for key, value in theirs.items() if key == "aws_credentials"}
    return s3.tensorstore_spec(path) | credentials | {"s3_request_retries": retries}


def _join_replicas(staged: Any) -> Any:
    return staged.any(0) if staged.dtype == bool else _levanters_join(staged)


# Levanter's own cannot load booleans onto several devices, and skipping outliers keeps some.
tensorstore_serialization._restore_replica_axis = _join_replicas
# Levanter's own always puts the bucket in a custom endpoint's host name, and has no hook.
tensorstore_serialization.build_kvstore_spec = _kvstore_spec

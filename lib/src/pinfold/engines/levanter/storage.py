"""Levanter's checkpoints, held to the same S3 set-up and patience as all else in the store."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import haliax as hax
import numpy as np
import tensorstore
from jax.experimental.array_serialization.serialization import GlobalAsyncCheckpointManager
from levanter import checkpoint, checkpoint_manifest, tensorstore_serialization
from levanter.utils.jax_utils import leaf_key_paths
from rigging.filesystem import cross_region

from pinfold.engines.levanter.leaves import units
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.memory import STAGED_BYTES, state_bytes
from pinfold.spec.errors import PinfoldError
from pinfold.store import outages, s3

_RETRY_SECONDS, _SAVE_SECONDS = 2, 1800
_USUAL_SAVES = 100
_WRITING = tensorstore_serialization.TensorStoreWriteConfig(
    max_staged_host_bytes=STAGED_BYTES, cache_pool_bytes=0
)
_levanters_spec = tensorstore_serialization.build_kvstore_spec
_levanters_join = tensorstore_serialization._restore_replica_axis
_levanters_copy = tensorstore_serialization._transfer_shard_to_pageable_host
_manifests: dict[str, Any] = {}
"""By checkpoint, until they are written."""
_log = logging.getLogger(__name__)


def check_region(run: Run, folder: str) -> None:
    """Levanter counts the bytes that cross regions, and would end the run at some later save."""
    limit = cross_region.CROSS_REGION_TRANSFER_LIMIT_BYTES
    if _USUAL_SAVES * state_bytes(run) > limit and cross_region.is_cross_region_url(folder):
        raise PinfoldError(
            f"{folder} is in another region than this machine, and Levanter moves at most "
            f"{limit / 2**30:.0f} GiB between regions. Give --store a bucket in the job's region, "
            f"or set {cross_region.MARIN_CROSS_REGION_OVERRIDE_ENV}=1 in the profile's env."
        )


def save_checkpoint(state: Any, step: int, target: str) -> Callable[[], None]:
    """Levanter's own function, less the requests that it makes before it returns."""
    _log.info("Saving checkpoint of step %d to %s", step, target)
    # By default a host waits 300 s for the others, which may still be waiting for the store.
    manager = GlobalAsyncCheckpointManager(timeout_secs=round(_SAVE_SECONDS + outages.patience()))
    tensorstore_serialization.tree_serialize_leaves_tensorstore(
        target, eqx.filter(state, eqx.is_array_like), manager, write_config=_WRITING
    )

    def finish() -> None:
        manager.wait_until_finished()
        if manifest := _manifests.pop(target, None):  # On the first host.
            checkpoint_manifest.write_manifest(target, manifest)
            checkpoint._save_metadata(target, step, is_temporary=False)

    return finish


def saved_weights(source: str, shape: Any) -> Iterator[Iterator[Any]]:
    """For each array of the model, its slices along the first axis, as its chunks lie."""
    context = tensorstore.Context()
    for path in units(leaf_key_paths(shape, "model", is_leaf=hax.is_named_array)):
        spec = tensorstore_serialization._create_ocdbt_spec(source, path.replace(".", "/"))
        yield _slices(tensorstore.open(spec, read=True, context=context).result())


def _slices(stored: Any) -> Iterator[Any]:
    if not stored.shape:
        yield stored.read().result()
        return
    rows = stored.chunk_layout.read_chunk.shape[0]
    for start in range(0, stored.shape[0], rows):
        yield stored[start : min(start + rows, stored.shape[0])].read().result()


def load_checkpoint(shape: Any, source: str, **options: Any) -> Any:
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


async def _copy_shard(shard: Any, part: Any = None) -> Any:
    if part is None and shard.device.platform == "cpu":
        return await asyncio.to_thread(np.copy, np.asarray(shard.data))
    return await _levanters_copy(shard, part)


def _join_replicas(staged: Any) -> Any:
    return staged.any(0) if staged.dtype == bool else _levanters_join(staged)


# Levanter's own cannot load booleans onto several devices, and skipping outliers keeps some.
tensorstore_serialization._restore_replica_axis = _join_replicas
# Levanter's own always puts the bucket in a custom endpoint's host name, and has no hook.
tensorstore_serialization.build_kvstore_spec = _kvstore_spec
# It would wait for the store between two steps.
tensorstore_serialization.write_manifest = _manifests.__setitem__
# On a CPU it would copy with one core, while training waits.
tensorstore_serialization._transfer_shard_to_pageable_host = _copy_shard

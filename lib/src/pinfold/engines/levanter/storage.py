"""Levanter's checkpoints, with the same S3 settings and outage timeout as the rest of the store."""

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
"""How many checkpoints a run is assumed to save, to estimate its traffic between regions."""
_WRITING = tensorstore_serialization.TensorStoreWriteConfig(
    max_staged_host_bytes=STAGED_BYTES, cache_pool_bytes=0
)
_levanters_spec = tensorstore_serialization.build_kvstore_spec
_levanters_join = tensorstore_serialization._restore_replica_axis
_levanters_copy = tensorstore_serialization._transfer_shard_to_pageable_host
_manifests: dict[str, Any] = {}
"""The manifests that are waiting to be written, by their checkpoint's path."""
_log = logging.getLogger(__name__)


def check_region(run: Run, folder: str) -> None:
    """Refuse a store in another region if the run's checkpoints may exceed Levanter's limit.

    Levanter counts the bytes that cross regions, and would end the run at some later save.
    """
    limit = cross_region.CROSS_REGION_TRANSFER_LIMIT_BYTES
    if _USUAL_SAVES * state_bytes(run) > limit and cross_region.is_cross_region_url(folder):
        raise PinfoldError(
            f"{folder} is in another region than this machine, and Levanter moves at most "
            f"{limit / 2**30:.0f} GiB between regions. Give --store a bucket in the job's region, "
            f"or set {cross_region.MARIN_CROSS_REGION_OVERRIDE_ENV}=1 in the profile's env."
        )


def save_checkpoint(state: Any, step: int, target: str) -> Callable[[], None]:
    """Start saving a checkpoint, and return a function that waits for it and completes it.

    This does what Levanter's own function does, but makes no requests before it returns.
    """
    _log.info("Saving checkpoint of step %d to %s", step, target)
    # By default a host waits 300 s for the others, which may still be waiting for the store.
    manager = GlobalAsyncCheckpointManager(timeout_secs=round(_SAVE_SECONDS + outages.patience()))
    tensorstore_serialization.tree_serialize_leaves_tensorstore(
        target, eqx.filter(state, eqx.is_array_like), manager, write_config=_WRITING
    )

    def finish() -> None:
        manager.wait_until_finished()
        if manifest := _manifests.pop(target, None):  # Only the first host has one.
            checkpoint_manifest.write_manifest(target, manifest)
            checkpoint._save_metadata(target, step, is_temporary=False)

    return finish


def saved_weights(source: str, shape: Any) -> Iterator[Iterator[Any]]:
    """Yield, for each saved array of the model, its chunks along the first axis."""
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
    spec = dict(_levanters_spec(path))
    if not path.startswith("s3://"):
        return spec
    retries = {
        "max_retries": max(1, round(outages.patience() / _RETRY_SECONDS)),
        "initial_delay": "1s",
        "max_delay": f"{_RETRY_SECONDS}s",
    }
    credentials = {key: value for key, value in spec.items() if key == "aws_credentials"}
    return s3.tensorstore_spec(path) | credentials | {"s3_request_retries": retries}


async def _copy_shard(shard: Any, part: Any = None) -> Any:
    if part is None and shard.device.platform == "cpu":
        return await asyncio.to_thread(np.copy, np.asarray(shard.data))
    return await _levanters_copy(shard, part)


def _join_replicas(staged: Any) -> Any:
    return staged.any(0) if staged.dtype == bool else _levanters_join(staged)


# Levanter cannot load booleans onto several devices, and skipping outliers keeps some.
tensorstore_serialization._restore_replica_axis = _join_replicas
# Levanter always puts the bucket in a custom endpoint's host name, and has no hook.
tensorstore_serialization.build_kvstore_spec = _kvstore_spec
# Writing the manifest at once would make training wait for the store between two steps.
tensorstore_serialization.write_manifest = _manifests.__setitem__
# On a CPU, Levanter would copy with one core, while training waits.
tensorstore_serialization._transfer_shard_to_pageable_host = _copy_shard

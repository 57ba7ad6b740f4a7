"""torch's distributed checkpoints, written while training goes on."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._storage_utils import _storage_setup
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from pinfold.engines.torch.devices import COLLECTIVE_TIMEOUT

_BYTES_AT_ONCE = 2**28


def start_saving(state: dict[str, Any], target: str) -> Callable[[], None]:
    """Copy the state, and return a function that waits until its files are written."""
    with contextlib.ExitStack() as stack:
        # Buffers can differ between ranks, and the weights' hash is rank 0's.
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        # To copy ahead, the writer's thread would open a context on the first GPU, on every rank.
        writer = _storage_setup(None, target)
        writer.per_thread_copy_ahead = 0
        saving = dcp.async_save(
            state,
            storage_writer=writer,
            planner=planner,
            process_group=_group(),
            async_stager=DefaultStager(StagingOptions(False, False, False, False)),
        )
        patience = stack.pop_all()

    def finish() -> None:
        with patience, checkpoint_errors():
            saving.result()

    return finish


def saved_weights(source: str, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Read a checkpoint's weights on this rank alone, a few tensors at a time."""
    with checkpoint_errors():
        stored = _storage_setup(None, source, reader=True).read_metadata().state_dict_metadata
        tensors: dict[str, Any] = {}
        for name in names:
            described = stored[f"model.{name}"]
            tensors[name] = torch.empty(described.size, dtype=described.properties.dtype)
            if (
                name == names[-1]
                or sum(tensor.nbytes for tensor in tensors.values()) >= _BYTES_AT_ONCE
            ):
                dcp.load({"model": tensors}, checkpoint_id=source, no_dist=True)
                yield from tensors.items()
                tensors = {}


def sha256_of(tensors: Iterable[tuple[str, Any]]) -> str:
    hasher = hashlib.sha256()
    for name, tensor in tensors:
        hasher.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
        hasher.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


@contextlib.contextmanager
def checkpoint_errors() -> Iterator[None]:
    """Unwrap a rank's error from torch's `CheckpointException`, which is not even an Exception."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        while cause.__context__ and not isinstance(cause, OSError):
            cause = cause.__context__
        raise cause if isinstance(cause, OSError) else ValueError(str(cause)) from None


@functools.cache
def _group() -> Any:
    """Return a process group for checkpoint writers, whose messages overlap those of training."""
    if dist.is_initialized():
        return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    return None

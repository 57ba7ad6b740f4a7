"""One rank of a measurement of the torch engine. It prints the largest of all ranks' figures.

The arguments are a folder with `run.json`, what to measure, the number of ranks, and this rank.
"""

import contextlib
import itertools
import json
import os
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pinfold.data.sources.files import content_digest
from pinfold.data.tokens.tokenizer import tokenizer_digest
from pinfold.engines.engine import RankInfo, open_engine
from pinfold.engines.torch import families
from pinfold.machine import process_peak_gib, usable_cores
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.base import objective_of
from pinfold.spec.job import Placement

_WARMUP_STEPS, _TIMED_STEPS = 3, 8
_LARGE_ELEMENTS = 2**16


def imported(run: Run, place: RankInfo, folder: Path) -> float:
    """Return the process's peak GiB with the engine and the model's code imported."""
    pkgutil.resolve_name(run.trainer)
    families.empty_model(run.model, run.train.seq_len)
    return process_peak_gib()


def loading(run: Run, place: RankInfo, folder: Path) -> float:
    """Return the process's peak GiB, torch itself included, once its model is ready to train."""
    with open_engine(run, place):
        return process_peak_gib()


def our_step(run: Run, place: RankInfo, folder: Path) -> float:
    with open_engine(run, place) as engine:
        engine.initialize()
        updates = engine.updates(_data(run))
        return _median_step(lambda: next(updates)["train/loss"])


def plain_step(run: Run, place: RankInfo, folder: Path) -> float:
    torch.set_num_threads(max(1, usable_cores() // place.placement.ranks))
    model = families.from_config(run.model, run.train.seq_len)
    for part in (*model.model.layers, model):
        fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters(), run.optimizer.lr, fused=True)
    rows = run.train.batch_size // place.placement.ranks
    tokens = torch.randint(run.model.vocab_size, (rows, run.train.seq_len))

    def step() -> float:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return _median_step(step)


def process_memory(run: Run, place: RankInfo, folder: Path) -> float:
    """Return the process's peak GiB over two steps, with a checkpoint written during the second."""
    with open_engine(run, place) as engine:
        engine.initialize()
        updates = engine.updates(_data(run))
        next(updates)
        await_files = engine.save(str(folder / "checkpoint"))
        next(updates)
        await_files()
    return process_peak_gib()


def faked_memory(run: Run, place: RankInfo, folder: Path) -> float:
    """Return the peak GiB that torch's allocator counts in a step, for a model of any size."""
    data, profiler = _data(run), torch.profiler.profile(profile_memory=True)
    with _without_values(), _Hollow(), profiler, open_engine(run, place) as engine:
        engine.initialize()
        next(engine.updates(data))
    events = (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]")
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return float(max(itertools.accumulate(changes)) / 2**30)


class _Hollow(TorchDispatchMode):
    """A mode in which an operation on large tensors allocates its results, and computes nothing.

    Fake tensors would not do, since the engine lays documents out by the values of small tensors.
    """

    def __torch_dispatch__(self, op: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        named = named or {}
        if DTensor in types:
            return NotImplemented
        tensors = [each for each in tree_leaves((given, named)) if isinstance(each, torch.Tensor)]
        is_large = any(t.is_floating_point() and t.numel() >= _LARGE_ELEMENTS for t in tensors)
        is_real = not types and not any(tensor.is_meta for tensor in tensors)
        if op.is_view or "c10d" in op.namespace or not (is_large and is_real):
            return op(*given, **named)
        if op._schema.is_mutable:
            return named.get("out", given[0]) if op._schema.returns else None
        if op is torch.ops.aten._unsafe_view.default:
            return op(*given, **named)
        given, named = tree_map_only(torch.Tensor, _on_meta, (given, named))
        results = op(*given, **named | ({"device": "meta"} if "device" in named else {}))
        return tree_map_only(
            torch.Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype), results
        )


def _on_meta(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@contextlib.contextmanager
def _without_values() -> Iterator[None]:
    """Leave out what needs the weights' values."""
    answers = {
        "language.first_weights": None,
        "language.fill": None,
        "language.why_not_packed": None,
        "language.check_gradients_agree": None,
        "decoder.Decoder.has_plain_head": True,
        "language.average_whole_gradients": None,
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(f"pinfold.engines.torch.{name}", return_value=answer))
        yield


def _data(run: Run) -> Any:
    inputs = {"train": content_digest(run.data.train), "lock": "", "harness": ""}
    return objective_of(run).prepare(inputs | {"tokenizer": tokenizer_digest(run.data.tokenizer)})


def _median_step(step: Callable[[], float]) -> float:
    ends = []
    for _ in range(_WARMUP_STEPS + _TIMED_STEPS):
        step()
        ends.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(ends[_WARMUP_STEPS - 1 :]))


def main(folder: Path, measure: str, ranks: int, rank: int) -> None:
    if measure == "faked_memory":
        dist.init_process_group("fake", store=FakeStore(), world_size=ranks, rank=0)
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=ranks, rank=rank)
    run = Run.from_dict(json.loads((folder / "run.json").read_text()))
    figure = globals()[measure](run, RankInfo(Placement(processes=ranks), rank), folder)
    largest = torch.tensor(figure, dtype=torch.float64)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    print(largest.item(), flush=True)
    os._exit(0)  # The group's threads can abort a normal exit.


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))

"""What the worker needs from a training framework. All policy stays outside it."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, cast

from pinfold.data.batching.prepare import Prepared
from pinfold.engines.registry import ENGINES
from pinfold.models.pretrained import pretrained_in
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.spec.job import Placement
from pinfold.store.checkpoints import CheckpointShelf
from pinfold.store.documents import damaged
from pinfold.store.records import EngineSetup
from pinfold.worker.ranks import Ranks


@dataclass(frozen=True)
class RankInfo:
    """A process's place among those of a job."""

    placement: Placement = field(default_factory=Placement)
    rank: int = 0
    coordinator: str | None = None
    """A `HOST:PORT` on rank 0 that is kept free for the framework's own rendezvous."""
    folder: str | None = None
    """The run's folder in its store."""
    code: str | None = None
    """The hash of the harness. With it, an engine may reuse what other runs have compiled."""


ALONE = RankInfo()
Loaded = Literal["weights", "state", "export"]
"""The part of a checkpoint to load. After `export`, an engine has no optimizer and cannot train."""


class Pending(Mapping[str, float]):
    """The metrics of a step that may still be running. Reading one, from any thread, blocks."""

    def __init__(self, read: Callable[[], dict[str, float]]) -> None:
        self._read = functools.cache(read)

    def __getitem__(self, name: str) -> float:
        return self._read()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())


class Engine(Protocol):
    """The interface through which a worker trains, evaluates and saves a model.

    On several hosts, every rank makes the same calls in the same order.
    """

    @property
    def step(self) -> int:
        """The number of updates so far."""

    def describe(self) -> EngineSetup:
        """Describe the hardware, with its `peak_flops` if known, and the attention kernel."""

    def initialize(self) -> None: ...

    def load(self, source: str, what: Loaded) -> None: ...

    def save(self, target: str) -> Callable[[], object]:
        """Copy the state, and return a function that waits until all ranks have written it."""

    def weights_sha256(self) -> str: ...

    def saved_sha256(self, source: str) -> str:
        """Compute `weights_sha256` from a checkpoint's shards.

        This needs no device and no other rank, and works in any thread.
        """

    def updates(self, data: Prepared) -> Iterator[Mapping[str, float]]:
        """Train to the end, yielding `train/loss`, `train/grad_norm` and more after each step.

        The metrics include `tokens` if the step's count is not the run's `tokens_per_step`. They
        may be `Pending`.
        """

    def evaluate(self, data: Prepared) -> dict[str, float]: ...

    def probe(self, data: Prepared) -> dict[str, float]:
        """Measure the speed of parts of a step, each in isolation, for a benchmark."""

    def profiling(self, folder: Path) -> contextlib.AbstractContextManager[None]: ...

    def hugging_face_weights(self) -> Mapping[str, Any]:
        """Return NumPy arrays, named and shaped as in transformers and PEFT. See `LazyWeights`."""

    def logits(self, tokens: Any) -> Any:
        """Return one document's logits at its `checked_places`, always computed in float32."""


def open_engine(
    run: Run, rank_info: RankInfo = ALONE, component: str | None = None
) -> contextlib.AbstractContextManager[Engine]:
    # Importing a framework takes seconds: the run is claimed and its log is open before that.
    opener = pkgutil.resolve_name(component or ENGINES[run.engine_name])
    return cast(contextlib.AbstractContextManager[Engine], opener(run, rank_info))


def check_pretrained(run: Run, inputs: Mapping[str, str]) -> None:
    """Raise if a folder of pretrained weights has been replaced since the run was planned."""
    for name, model in pretrained_in(run).items():
        if model.digest() != inputs[name]:
            raise PinfoldError(
                f"The model at {model.path} is not the one in the run's id. Restore it."
            )


def load_checkpoint(
    engine: Engine,
    shelf: CheckpointShelf,
    step: int,
    what: Loaded,
    ranks: Ranks,
) -> None:
    """Load a checkpoint, and check that its weights are the ones that were saved."""
    expected = ranks.decide(lambda: shelf.weights_sha256(step))
    with ranks.entered(lambda: shelf.loading(step)) as source:
        try:
            engine.load(source, what)
        except (ValueError, OSError) as error:
            shelf.weights_sha256(step)  # Raises if it is the store that is at fault.
            raise damaged(shelf.at(step), describe_error(error)[:200]) from error
    # A model's buffers may differ between ranks, and the saved hash is rank 0's.
    if engine.weights_sha256() != expected and ranks.rank == 0:
        raise damaged(shelf.at(step), "its weights are not the ones that were saved")

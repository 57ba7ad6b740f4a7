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
from pinfold.store.documents import Document, damaged
from pinfold.worker.ranks import Ranks


@dataclass(frozen=True)
class RankInfo:
    """A process's place among those of a job."""

    placement: Placement = field(default_factory=Placement)
    rank: int = 0
    coordinator: str | None = None
    """`HOST:PORT` on rank 0, kept free for the framework's own rendezvous."""
    folder: str | None = None
    """The run's, in its store."""
    code: str | None = None
    """The hash of the harness. With it, an engine may reuse what other runs have compiled."""


ALONE = RankInfo()
Loaded = Literal["weights", "state", "export"]
"""What is taken of a checkpoint. After `export`, an engine has no optimizer, and cannot train."""


class Pending(Mapping[str, float]):
    """The metrics of a step that devices may still be at. Reading one, from any thread, waits."""

    def __init__(self, read: Callable[[], dict[str, float]]) -> None:
        self._read = functools.cache(read)

    def __getitem__(self, name: str) -> float:
        return self._read()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())


class Engine(Protocol):
    """On several hosts, every rank makes the same calls in the same order."""

    @property
    def step(self) -> int:
        """The number of updates so far."""

    def describe(self) -> Document:
        """The hardware, with its `peak_flops` if known, and the attention kernel in use."""

    def initialize(self) -> None: ...

    def load(self, source: str, what: Loaded) -> None: ...

    def save(self, target: str) -> Callable[[], object]:
        """Returns once the state is copied, with what waits until all ranks have written it."""

    def weights_sha256(self) -> str: ...

    def saved_sha256(self, source: str) -> str:
        """The same, from a checkpoint's shards. It needs no device or other rank, in any thread."""

    def updates(self, data: Prepared) -> Iterator[Mapping[str, float]]:
        """Train to the end, yielding `train/loss`, `train/grad_norm` and more after each step.

        With `tokens`, if the step's are not the run's `tokens_per_step`. They may be `Pending`.
        """

    def evaluate(self, data: Prepared) -> dict[str, float]: ...

    def probe(self, data: Prepared) -> dict[str, float]:
        """For a benchmark: the speed of parts of a step, each alone."""

    def profiling(self, folder: Path) -> contextlib.AbstractContextManager[None]: ...

    def hugging_face_weights(self) -> Mapping[str, Any]:
        """NumPy arrays, named and shaped as transformers and PEFT have them. See `LazyWeights`."""

    def logits(self, tokens: Any) -> Any:
        """At the `checked_places` of one document, in float32 whatever the run's precision."""


def open_engine(
    run: Run, rank_info: RankInfo = ALONE, component: str | None = None
) -> contextlib.AbstractContextManager[Engine]:
    # Importing a framework takes seconds: the run is claimed and its log is open before that.
    opener = pkgutil.resolve_name(component or ENGINES[run.engine_name])
    return cast(contextlib.AbstractContextManager[Engine], opener(run, rank_info))


def check_pretrained(run: Run, inputs: Mapping[str, str]) -> None:
    """A folder of weights may have been replaced since the run was planned."""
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
    # A model's buffers may differ between ranks, and the hash is the first's.
    if engine.weights_sha256() != expected and ranks.rank == 0:
        raise damaged(shelf.at(step), "its weights are not the ones that were saved")

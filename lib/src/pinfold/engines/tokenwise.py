"""What both engines share in carrying out a `Procedure`: its steps, its samples and its teacher."""

import abc
import collections
import contextlib
import functools
import itertools
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.trees import in_forests
from pinfold.data.tokens.prompter import Prompter
from pinfold.data.tokens.questions import Option
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.engines import processor
from pinfold.engines.engine import Engine, Loaded
from pinfold.inference.generation import Generation
from pinfold.inference.model import Model
from pinfold.inference.runtime import OptionScore
from pinfold.machine import TUNED_HEAP
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.tokenwise import Procedure, Request, Turn, Write
from pinfold.spec.sampling import Sampling
from pinfold.store.location import Location

_UNFINISHED_BATCH = "batch.npz"
"""The file of a checkpoint that holds a batch with steps left."""
Extend = Callable[[Sequence[Generation]], Iterator[Generation]]


class TeacherRuntime(Protocol):
    def score(self, options: Sequence[Option]) -> list[OptionScore]: ...

    def likeliest(
        self, options: Sequence[Option], count: int, vocab_size: int
    ) -> list[tuple[Any, Any]]:
        """Return each option's `count` highest log-probabilities and their ids, by scored token.

        Only ids below `vocab_size` are chosen, since a student may lack the ids that only pad
        a teacher's vocabulary.
        """


class LocalTeacher:
    """A run's teacher on this rank's devices. It is loaded when it is first needed."""

    def __init__(self, run: Run, load: Callable[[Model], TeacherRuntime], hardware: object) -> None:
        self._model = Model(
            run.get("distill.teacher"), run.train.seq_len, dtype=run.train.compute_type
        )
        self._load, self._vocab_size = load, Tokenizer.of(run.data).size
        self.rounding: object = [hardware, run.engine_name, run.train.compute_type]

    def log_probs(self, sequences: Sequence[Option]) -> Any:
        scores = self._runtime.score(sequences) if sequences else []
        return np.array([value for score in scores for value in score.log_probs], np.float32)

    def likeliest(self, sequences: Sequence[Option], count: int) -> tuple[Any, Any]:
        parts = self._runtime.likeliest(sequences, count, self._vocab_size) if sequences else []
        empty = (np.zeros((0, count), np.float32), np.zeros((0, count), np.int32))
        log_probs, ids = map(np.concatenate, zip(empty, *parts, strict=True))
        return log_probs, ids.astype(np.int32)

    def close(self) -> None:
        vars(self).pop("_runtime", None)

    @functools.cached_property
    def _runtime(self) -> TeacherRuntime:
        return self._load(self._model)


class Tokenwise(abc.ABC):
    """The part of an engine that hands its steps to the run's procedure.

    It comes first among an engine's base classes, since it adds to their methods.
    """

    _run: Run

    @property
    @abc.abstractmethod
    def rank(self) -> int: ...

    @abc.abstractmethod
    def _sampling(self) -> contextlib.AbstractContextManager[Extend]:
        """Give this rank a sampler with the current weights, and free it afterwards."""

    @functools.cached_property
    def procedure(self) -> Procedure:
        procedure: Procedure = pkgutil.resolve_name(str(self._run.procedure))(self._run, self)
        return procedure

    @contextlib.contextmanager
    def writing(self, prompter: Prompter, sampling: Sampling) -> Iterator[Write]:
        with self._sampling() as extend:
            yield functools.partial(_write, extend, prompter, sampling)

    def updates(self, data: Prepared) -> Iterator[Mapping[str, float]]:
        with contextlib.closing(self.procedure):
            for step in range(cast(Engine, self).step + 1, self._run.train.total_steps + 1):
                metrics = self.procedure.take_step(step, data)
                # Every step has other shapes, so in a usual heap its freed buffers would pile up.
                if not TUNED_HEAP.items() <= os.environ.items():
                    processor.return_freed_memory()
                yield metrics

    def save(self, target: str) -> Callable[[], object]:
        """Start a checkpoint that also has the procedure's state."""
        await_files = cast(Engine, super()).save(target)
        saved = self.procedure.saved() if self.rank == 0 else None

        def finish() -> None:
            await_files()
            if saved:
                (Location.parse(target) / _UNFINISHED_BATCH).write(saved)

        return finish

    def load(self, source: str, what: Loaded) -> None:
        cast(Engine, super()).load(source, what)
        if what == "state" and (file := Location.parse(source) / _UNFINISHED_BATCH).exists():
            self.procedure.restore(file.read())


def in_passes(
    sequences: Sequence[Option], devices: int, room: int, shares: bool
) -> list[list[list[int]]]:
    """Deal sequences out, and return for each pass the numbers of those on each device.

    A device takes up to `room` tokens at once. With `shares`, a common prefix counts only once.
    """
    ends = np.cumsum([len(sequence.tokens) for sequence in sequences])
    # Neighbours stay together, since they are the samples for one prompt.
    owners = (ends - 1) * devices // ends[-1]
    by_device = []
    for device in range(devices):
        numbers = np.flatnonzero(owners == device).tolist()
        own = [sequences[number] for number in numbers]
        longest = max((len(sequence.tokens) for sequence in own), default=1)
        if shares:
            parts: Any = in_forests(own, room)
        else:
            parts = itertools.batched(range(len(own)), max(1, room // longest))
        by_device.append([[numbers[place] for place in part] for part in parts])
    return list(map(list, itertools.zip_longest(*by_device, fillvalue=[])))


def _write(
    extend: Extend, prompter: Prompter, sampling: Sampling, requests: Sequence[Request]
) -> list[Turn]:
    drafts = [
        Generation(
            request.tokens,
            request.episode,
            sampling,
            prompter.stop_ids,
            prompter.decoder_after(request.tokens, request.follows_a_chat),
            max_tokens=request.max_tokens,
            seq_len=prompter.seq_len,
            follows_a_chat=request.follows_a_chat,
            awaited_tag=prompter.awaited_tag(request.tokens),
            tempers_log_probs=True,
        )
        for request in requests
    ]
    collections.deque(extend(drafts), maxlen=0)
    return list(map(_turn_of, drafts))


def _turn_of(draft: Generation) -> Turn:
    written, tokens = draft.completion(), [step.token for step in draft.steps]
    log_probs = [step.log_prob or 0.0 for step in draft.steps]
    return Turn(tokens, log_probs, written.text, written.reply, is_cut=not written.stopped)

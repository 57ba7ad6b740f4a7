"""Deciding when a run's checkpoint is due, and committing it, on rank 0."""

import contextlib
import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from pinfold.models.export.writer import describe_checkpoint
from pinfold.nodes.train.spec.run import Run
from pinfold.store.attempts import RecordWriter
from pinfold.store.cache import note_use
from pinfold.store.checkpoints import PLANNED_READER
from pinfold.store.metrics import MetricsWriter
from pinfold.store.records import CurveMark

_SHORTEST_INTERVAL = 60.0
_IDLE_STORE = 4
"""The least time between two interim checkpoints, as a multiple of the time to write one."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Draft:
    step: int
    good_step: int
    mark: CurveMark
    is_interim: bool
    started: float
    folder: contextlib.ExitStack


class Saver:
    """The keeper of a run's checkpoints while it trains.

    Each checkpoint in turn goes through `begin` and `copied`, then `commit` in another thread.
    """

    def __init__(
        self,
        run: Run,
        writer: RecordWriter,
        metrics: MetricsWriter,
        cache_entries: list[Path],
        clock: Callable[[], float],
    ) -> None:
        self._run, self._writer, self._metrics, self._clock = run, writer, metrics, clock
        self._cache_entries = cache_entries
        self._shelf = writer.folder.checkpoints
        self._milestones = run.milestones
        self._interim = self._shelf.interim_steps()
        self._saved_at = self._lasting_at = clock()
        self._held_up = self._writing = 0.0
        self._draft: _Draft | None = None
        self._needed: Collection[int] = ()
        # `keep` is not in the id, so a launch that forgets to repeat it resumes the same run.
        earlier = [attempt.get("checkpoints", {}) for attempt in writer.record["attempts"][:-1]]
        most = max(
            (policy["keep"] or math.inf for policy in earlier if "keep" in policy), default=0
        )
        is_lowered = (run.checkpoints.keep or math.inf) < most
        self._spared = set(self._shelf.steps()) - self._interim if is_lowered else set()

    def keep(self, steps: Collection[int]) -> None:
        """Protect these steps' checkpoints for good, whether they are there or still to come."""
        self._needed = steps
        for step in set(self._shelf.steps()).intersection(steps):
            self._shelf.protect(step, PLANNED_READER)

    def is_due(self, step: int) -> bool:
        if self._draft:  # A timed checkpoint can be put off, so training does not wait for it.
            return self._is_counted(step)
        return self._clock() - self._saved_at >= self.interval or self._is_lasting(step)

    @property
    def interval(self) -> float:
        """The seconds between interim checkpoints, which depend on what the last one cost."""
        policy = self._run.checkpoints
        if not (policy.minutes and policy.overhead):
            return float("inf")
        return max(_SHORTEST_INTERVAL, self._held_up / policy.overhead, _IDLE_STORE * self._writing)

    def begin(self, step: int, good_step: int, must_last: bool) -> str:
        """Start a checkpoint, and return the folder or URL that the engine is to write to."""
        is_interim, folder = not (must_last or self._is_lasting(step)), contextlib.ExitStack()
        self._writer.claim.confirm()  # The step's folder may be a successor's by now.
        target = folder.enter_context(self._shelf.writing(step))
        self._draft = _Draft(step, good_step, self._metrics.mark, is_interim, self._clock(), folder)
        return str(target)

    def copied(self) -> None:
        """Note that the engine has copied its state, so that training goes on from here."""
        if draft := self._draft:
            self._saved_at = self._clock()
            self._held_up = self._saved_at - draft.started
            self._lasting_at = self._lasting_at if draft.is_interim else self._saved_at

    def commit(self, await_files: Callable[[], str]) -> None:
        """Finish the checkpoint once `await_files` returns the weights' hash, and prune others."""
        if not (draft := self._draft):
            return
        with draft.folder:
            weights_sha256 = await_files()
            self._writer.claim.confirm()
            # Publish the curve first: a checkpoint must never be ahead of it.
            self._metrics.publish()
        self._writer.claim.confirm()
        if self._run.jax:
            modules = self._writer.record["imports"]["experiment"]
            describe_checkpoint(self._shelf.at(draft.step), self._run, weights_sha256, modules)
        self._shelf.commit(draft.step, weights_sha256, draft.mark, draft.is_interim)
        if draft.step in self._needed:
            self._shelf.protect(draft.step, PLANNED_READER)
        self._interim |= {draft.step} if draft.is_interim else set()
        self.prune(draft.good_step)
        self._shelf.seal(draft.step, self._writer.claim.confirm)
        for entry in self._cache_entries:
            note_use(entry)
        self._writing, self._draft = self._clock() - draft.started, None
        costs = (draft.step, self._writing, self._held_up)
        _log.info("The checkpoint of step %d took %.1f s, and held training up for %.2f s", *costs)

    def prune(self, good_step: int) -> None:
        kept = {*self._milestones, *self._spared}
        self._shelf.prune(self._run.checkpoints.keep, good_step, kept, self._interim)

    def _is_lasting(self, step: int) -> bool:
        minutes = self._run.checkpoints.minutes
        is_overdue = minutes and self._clock() - self._lasting_at >= 60 * minutes
        return bool(is_overdue) or self._is_counted(step)

    def _is_counted(self, step: int) -> bool:
        every, last = self._run.checkpoints.every, self._run.train.total_steps
        return step == last or step in self._milestones or bool(every and step % every == 0)

"""The policy around a run's steps, on rank 0: where to start, and when to save, stop or give up."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from pinfold.data.batching.prepare import Prepared
from pinfold.nodes.train.spec.job import RunJob
from pinfold.nodes.train.work.divergence import DivergenceGuard
from pinfold.nodes.train.work.saving import Saver
from pinfold.nodes.train.work.trackers import tracking
from pinfold.nodes.train.work.watchdog import Watchdog
from pinfold.store.attempts import RecordWriter
from pinfold.store.metrics import (
    MetricsWriter,
    changed_curve,
    curve_fault,
    describe_gaps,
    steady_speed,
)
from pinfold.store.records import CurveMark, EngineSetup, FinalFields, Row, State
from pinfold.store.rollouts import RolloutShelf
from pinfold.store.runs import NodeFolder, first_steps
from pinfold.worker.chores import Background
from pinfold.worker.leader import Ending

Origin = tuple[str, int, Literal["weights", "state"]]
"""A run's folder, the step of its checkpoint, and what to load of it."""
_PUBLISH_SECONDS = 10.0
_log = logging.getLogger(__name__)


class Supervisor:
    """Rank 0's decision maker, which writes the run's folder and never touches the engine."""

    def __init__(
        self,
        job: RunJob,
        data: Prepared,
        writer: RecordWriter,
        stop: threading.Event,
        clock: Callable[[], float] = time.monotonic,
        on_stall: Callable[[str], object] = _log.error,
    ) -> None:
        self.writer = writer
        self._job = job
        self._run = job.run
        self._data = data
        self._stop = stop
        self._clock = clock
        self._folder = writer.folder
        self._shelf = writer.folder.checkpoints
        self._cache_entries = [f for split in data.splits.values() for f in split.folders]
        self._last_step = job.run.train.total_steps
        # A tree's shared tokens are computed once, so their count says little of its FLOPs.
        full_flops = None if job.run.takes_trees else job.header.get("flops_per_token")
        self._flops_per_token = full_flops and job.run.without_frozen_gradients(full_flops)
        self._milestones = job.run.milestones
        self._evaluation_steps = job.run.train.evaluation_steps()
        self._is_resuming = bool(self._shelf.steps())
        self._shorter = None if self._is_resuming else self._finished_shorter_run()
        self._publisher, self._published_at = Background("publish"), clock()
        self._unpublished: Row | None = None
        """The metrics as of an evaluation that the record has yet to get."""
        self.watchdog = Watchdog(job.run.execution.stall_minutes, self._say, on_stall)
        self._message: str | None = None

    def origin(self) -> Origin | None:
        if self._is_resuming:
            return str(self._folder.location), self._shelf.choose(self._job.step), "state"
        if self._shorter:
            return str(self._shorter.location), self._shorter.checkpoints.choose(None), "state"
        if init := self._run.train.init:
            return init.run, NodeFolder.open(init.run).checkpoints.choose(init.step), init.load
        return None

    def begin(self, step: int, details: EngineSetup) -> tuple[bool, bool]:
        """Set up the attempt once the engine has its starting weights.

        Return whether to evaluate before the first step, and whether to save a checkpoint then.
        """
        init, record = self._run.train.init, self.writer.record
        mark = self._shelf.curve_mark(step) if self._is_resuming else None
        if self._shorter:
            mark = self._take_curve_of(self._shorter, step)
        _log.info("Starting after step %d", step)
        # Open the curve first, so that nothing has been deleted if it is damaged.
        self._metrics = MetricsWriter(self._folder.metrics, step, mark)
        if self._metrics.gaps:
            _log.warning("%s", self._gap_notice)
        described = self._data.describe(self._run.train.eval_rows)
        record.update({"data": described, "weights_sha256": None, "curve": None})
        record.pop("tokens_per_second", None)
        self._peak_flops = details["hardware"]["peak_flops"]
        record["caches"] = ["/".join(entry.path.split("/")[-2:]) for entry in self._cache_entries]
        self._drop_exports_past(step)
        self._shelf.rewind(step)
        if self._run.rl:
            RolloutShelf(self._folder.location).rewind(step)
        entries = [Path(entry.path) for entry in self._cache_entries]
        self.saver = Saver(self._run, self.writer, self._metrics, entries, self._clock)
        self.saver.keep(self._job.needed_steps)
        record["final"] = dict(self._metrics.final)
        self.writer.note(phase="training", start_step=step, **details)
        first_step = (init.step or 0) if init and init.load == "state" else 0
        self._guard = DivergenceGuard(self._run, first_step)
        for row in self._metrics.rows():
            self._guard.observe(row)
        if self._metrics.gaps and self._metrics.gaps[-1][1] == step:
            self._guard.good_step = step  # Nothing says otherwise.
        if self._is_resuming or self._run.benchmark:
            return False, False
        # A store that cannot take a checkpoint fails now, and not after the first hour.
        return not step and not self._metrics.final and self.evaluates(0), True

    @contextlib.contextmanager
    def tracking(self, step: int) -> Iterator[None]:
        with tracking(self._job, self._folder.location, step) as self._track:
            if not step and self._metrics.final:
                self._track({k: v for k, v in self._metrics.final.items() if v is not None})
            yield

    def evaluates(self, step: int) -> bool:
        is_due = step in self._evaluation_steps or self._is_milestone(step)
        return is_due and self._data.has_evaluation and not self._run.benchmark

    def observe(
        self, step: int, values: dict[str, float], seconds: float, scores: Mapping[str, float]
    ) -> bool:
        """Record a step's metrics, and return False if the run has diverged with that step."""
        tokens = values.pop("tokens", self._run.train.tokens_per_step)
        before = self._metrics.final.get("tokens") or (step - 1) * tokens
        row, speed = {"step": step, "tokens": before + tokens, **values}, tokens / seconds
        row["throughput/step_seconds"] = round(seconds, 5)
        row["throughput/tokens_per_second"] = round(speed, 1)
        if self._peak_flops and self._flops_per_token:
            row["throughput/mfu"] = round(speed * self._flops_per_token / self._peak_flops, 6)
        if scores:
            row |= scores
            _log.info("Step %d: %s", step, row)
        self.append(row)
        self._track(row)
        if why := self._guard.observe(row):
            self._message = why
        return not why

    def append(self, row: dict[str, float]) -> None:
        if self._folder.location.local:  # Else the line goes to this machine's disk first.
            self.writer.claim.confirm()
        self._metrics.append(row)
        if any(name.startswith("eval/") for name in row):
            self._unpublished = dict(self._metrics.final)
        is_due = self._unpublished or self._clock() - self._published_at > _PUBLISH_SECONDS
        if self._publisher.check() and is_due:
            self._publisher.start(self._publish, self._unpublished)
            self._published_at, self._unpublished = self._clock(), None

    def await_publishing(self) -> None:
        """Wait for background publishing, which must end before this thread changes the record."""
        self._publisher.wait()

    def needs_weights(self, step: int) -> bool:
        """Return whether the next step must wait for this step's weights, whatever its metrics."""
        is_wanted = self.evaluates(step) or self.exports(step) or self.stops_after(step)
        return is_wanted or self.saves(step, False) or step == self._last_step

    def exports(self, step: int) -> bool:
        """Return whether a step before the last is exported. The last step always is."""
        every = None if self._run.benchmark else self._run.checkpoints.export_every
        return step < self._last_step and every is not None and step % every == 0

    def stops_after(self, step: int) -> bool:
        is_asked = self._stop.is_set() or step >= (self._job.stop_at or float("inf"))
        return step < self._last_step and is_asked

    def saves(self, step: int, is_stopping: bool) -> bool:
        return (is_stopping or self.saver.is_due(step)) and not self._run.benchmark

    def begin_saving(self, step: int, must_last: bool) -> str:
        return self.saver.begin(step, self._guard.good_step, must_last)

    def end_steps(self, state: State, step: int) -> None:
        """Complete the curve, and rewind or prune checkpoints. Call this after the last save."""
        self.await_publishing()
        self.writer.claim.confirm()
        self._metrics.complete()
        if state == "diverged":
            self._shelf.rewind(self._guard.good_step)
            for kept in self._shelf.steps()[-1:]:
                self._message = f"{self._message} Last good checkpoint: step {kept}."
        if state != "done" or self._run.benchmark:
            return
        good_step = step
        if self._guard.is_troubled:
            good_step = self._guard.good_step
            self._message = f"It ended with its loss high or not finite since step {good_step + 2}."
        self.saver.prune(good_step)
        if self._run.is_exported and not self._job.has_follow_up:
            self.writer.note(phase="exporting")

    def ending(self, state: State, step: int) -> Ending:
        mark, rows = self._metrics.mark, self._metrics.rows()
        fields: FinalFields = {
            "final": mark.pop("final"),
            "curve": mark,
            "tokens_per_second": steady_speed(rows, first_steps(self.writer.record)),
        }
        if state == "done" and not self._run.benchmark:
            fields["weights_sha256"] = self._shelf.weights_sha256(step)
        notes = [self._message, self._gap_notice if self._metrics.gaps else None]
        self.writer.attempt["end_step"] = step
        is_paused = bool(self._job.stop_at and step >= self._job.stop_at)
        return Ending(state, " ".join(filter(None, notes)) or None, fields, is_paused)

    @property
    def _gap_notice(self) -> str:
        gaps = describe_gaps(self._metrics.gaps)
        return f"metrics.jsonl was damaged: {gaps}. The weights and the counts are unharmed."

    def _finished_shorter_run(self) -> NodeFolder | None:
        for folder in map(self._folder.store.run, self._job.shorter_runs):
            status = folder.status()
            if status.state == "done" and status.step in folder.checkpoints.steps():
                return folder
        return None

    def _take_curve_of(self, shorter: NodeFolder, step: int) -> CurveMark | None:
        """Copy a shorter run's curve, whose steps are this run's first, and return its mark."""
        content = shorter.metrics.read() if shorter.metrics.exists() else b""
        mark = shorter.checkpoints.curve_mark(step)
        # Check here, so that the error names the file that is at fault, and not our copy.
        if mark and len(content) >= mark["size"] and (why := curve_fault(shorter.metrics, mark)):
            raise changed_curve(shorter.metrics, why)
        self._folder.metrics.write(content)
        self.writer.record["continues"] = {"id": shorter.location.name, "step": step}
        return mark

    def _drop_exports_past(self, step: int) -> None:
        exports = self.writer.record["exports"]
        for name in [name for name in exports if exports[name]["step"] > step]:
            del exports[name]
            (self._folder.location / name).remove()

    def _publish(self, final: Row | None) -> None:
        self.writer.claim.confirm()
        self._metrics.publish()
        if final:
            self.writer.update(final=final)

    def _say(self, message: str | None) -> None:
        self.writer.update(message=message)

    def _is_milestone(self, step: int) -> bool:
        return step == self._last_step or step in self._milestones

"""The policy around an engine's steps: resuming, evaluating, saving, stopping and exporting."""

import contextlib
import logging
import threading
import time
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor

from pinfold.data.prepare import prepare
from pinfold.engines.engine import Engine, load_checkpoint
from pinfold.spec.job import RunJob
from pinfold.store.attempts import RecordWriter
from pinfold.store.cache import note_use
from pinfold.store.documents import Document
from pinfold.store.location import Location
from pinfold.store.metrics import (
    MetricsWriter,
    changed_curve,
    curve_fault,
    describe_gaps,
    read_metrics,
    steady_speed,
)
from pinfold.store.runs import NodeFolder, State, first_steps
from pinfold.work.train.divergence import DivergenceGuard
from pinfold.work.train.exporting import export
from pinfold.work.train.trackers import tracking

_PUBLISH_SECONDS = 10.0
_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, job: RunJob, writer: RecordWriter, stop: threading.Event) -> None:
        self._job = job
        self._run = job.run
        self._writer = writer
        self._stop = stop
        self._folder = writer.folder
        self._shelf = writer.folder.checkpoints
        self._data = prepare(job.run, job.inputs)
        self._cache_entries = [f for split in self._data.splits.values() for f in split.folders]
        self._milestones = job.run.milestones
        self._evaluation_steps = job.run.train.evaluation_steps()
        self._saved_at = self._published_at = time.monotonic()
        self._sealer = ThreadPoolExecutor(1)
        self._sealing: Future[None] | None = None

    def train(self, engine: Engine) -> tuple[State, str | None, Document]:
        """Returns the run's new state, a message, and what else its record should now say."""
        with self._sealer:
            self._start(engine)
            state, message = self._take_steps(engine)
            self._await_seal()
        fields = self._outcome()
        if state == "done" and self._run.benchmark:
            self._writer.note(probes=engine.probe(self._data))
        elif state == "done":
            good_step = engine.step
            if self._guard.is_troubled:
                good_step = self._guard.good_step
                message = f"It ended with its loss high or not finite since step {good_step + 2}."
            self._shelf.prune(self._run.checkpoints.keep, good_step, self._milestones)
            if self._run.is_exported:
                self._writer.note(phase="exporting")
                export(engine, self._job, self._writer)
            fields["weights_sha256"] = self._shelf.weights_sha256(engine.step)
        if self._metrics.gaps:
            message = " ".join(filter(None, [message, self._gap_notice]))
        return state, message, fields

    @property
    def _gap_notice(self) -> str:
        gaps = describe_gaps(self._metrics.gaps)
        return f"metrics.jsonl was damaged: {gaps}. The weights and the counts are unharmed."

    def _outcome(self) -> Document:
        self._metrics.publish()
        mark, rows = self._metrics.mark, read_metrics(self._folder.metrics)
        return {
            "final": mark.pop("final"),
            "curve": mark,
            "tokens_per_second": steady_speed(rows, first_steps(self._writer.record)),
        }

    def _start(self, engine: Engine) -> None:
        init = self._run.train.init
        resuming, mark = bool(self._shelf.steps()), None
        if resuming:
            load_checkpoint(engine, self._shelf, self._shelf.choose(self._job.step))
            mark = self._shelf.curve_mark(engine.step)
        elif shorter := self._finished_shorter_run():
            self._go_on_from(shorter, engine)
            mark = shorter.checkpoints.curve_mark(engine.step)
        elif init:
            parent = NodeFolder(Location.parse(init.run)).checkpoints
            load_checkpoint(engine, parent, parent.choose(init.step), init.load)
        else:
            engine.initialize()
        _log.info("Starting after step %d", engine.step)
        # First: if the curve is damaged, nothing has been deleted.
        self._metrics = MetricsWriter(self._folder.metrics, engine.step, mark)
        if self._metrics.gaps:
            _log.warning("%s", self._gap_notice)
        described = self._data.describe(self._run.train.eval_rows)
        self._writer.record.update(data=described, weights_sha256=None, curve=None)
        self._writer.record.pop("tokens_per_second", None)
        details = engine.describe()
        self._peak_flops = details["hardware"]["peak_flops"]
        self._writer.record["caches"] = [f"{e.parent.name}/{e.name}" for e in self._cache_entries]
        self._drop_exports_past(engine.step)
        self._shelf.rewind(engine.step)
        self._writer.record["final"] = self._metrics.final
        self._writer.note(phase="training", start_step=engine.step, **details)
        first_step = (init.step or 0) if init and init.load == "state" else 0
        self._guard = DivergenceGuard(self._run, first_step)
        for row in read_metrics(self._folder.metrics):
            self._guard.observe(row)
        if self._metrics.gaps and self._metrics.gaps[-1][1] == engine.step:
            self._guard.good_step = engine.step  # Nothing says otherwise.
        if resuming or self._run.benchmark:
            return
        if not engine.step and not self._metrics.final and self._evaluation_is_due(0):
            self._append({"step": 0, "tokens": 0} | engine.evaluate(self._data))
        # A store that cannot take a checkpoint fails now, and not after the first hour.
        self._save(engine)

    def _finished_shorter_run(self) -> NodeFolder | None:
        for folder in map(self._folder.store.run, self._job.shorter_runs):
            status = folder.status()
            if status.state == "done" and status.step in folder.checkpoints.steps():
                return folder
        return None

    def _go_on_from(self, shorter: NodeFolder, engine: Engine) -> None:
        """Its steps are this run's first, so its curve is too."""
        load_checkpoint(engine, shorter.checkpoints, shorter.checkpoints.choose(None))
        content = shorter.metrics.read() if shorter.metrics.exists() else b""
        mark = shorter.checkpoints.curve_mark(engine.step)
        # Here, so that the error names the file that is at fault, and not our copy.
        if mark and len(content) >= mark["size"] and (why := curve_fault(shorter.metrics, mark)):
            raise changed_curve(shorter.metrics, why)
        self._folder.metrics.write(content)
        self._writer.record["continues"] = {"id": shorter.location.name, "step": engine.step}

    def _drop_exports_past(self, step: int) -> None:
        exports = self._writer.record["exports"]
        for name in [name for name in exports if exports[name]["step"] > step]:
            del exports[name]
            (self._folder.location / name).remove()

    def _take_steps(self, engine: Engine) -> tuple[State, str | None]:
        last = self._run.train.total_steps
        if engine.step < last and self._should_stop(engine.step):
            return "stopped", None
        with (
            tracking(self._job, self._folder.location, engine.step) as track,
            contextlib.closing(self._measured_steps(engine)) as rows,
        ):
            if not engine.step and self._metrics.final:
                track({k: v for k, v in self._metrics.final.items() if v is not None})
            for row in rows:
                step = engine.step
                if self._evaluation_is_due(step):
                    row |= engine.evaluate(self._data)
                    _log.info("Step %d: %s", step, row)
                self._append(row)
                track(row)
                if why := self._guard.observe(row):
                    self._metrics.publish()
                    self._await_seal()
                    self._shelf.rewind(self._guard.good_step)
                    kept = self._shelf.steps()
                    return "diverged", why + (
                        f" Last good checkpoint: step {kept[-1]}." if kept else ""
                    )
                # Before the checkpoint: a run that resumes after a step never comes back to it.
                if step < last and self._is_due(step, self._run.checkpoints.export_every):
                    export(engine, self._job, self._writer)
                stopping = step < last and self._should_stop(step)
                if (stopping or self._checkpoint_is_due(step)) and not self._run.benchmark:
                    self._save(engine)
                if stopping:
                    return "stopped", None
        return "done", None

    def _measured_steps(self, engine: Engine) -> Generator[dict[str, float], None, None]:
        train, window = self._run.train, self._run.execution.profiler
        flops = self._run.flops_per_token
        profiled = range(window.start, window.start + window.steps) if window else range(0)
        updates = engine.updates(self._data)
        with contextlib.ExitStack() as trace:
            first = engine.step + 1
            for step in range(first, train.total_steps + 1):
                if step in profiled and step in (first, profiled.start):
                    folder = trace.enter_context((self._folder.location / "profile").adding())
                    trace.enter_context(engine.profiling(folder))
                started = time.perf_counter()
                values = next(updates)
                seconds = time.perf_counter() - started
                if step + 1 not in profiled:
                    trace.close()
                tokens = values.pop("tokens", train.tokens_per_step)
                before = self._metrics.final.get("tokens") or (step - 1) * tokens
                row, speed = {"step": step, "tokens": before + tokens, **values}, tokens / seconds
                row["throughput/step_seconds"] = round(seconds, 5)
                row["throughput/tokens_per_second"] = round(speed, 1)
                # DPO computes shared tokens once, so its count of tokens says little of its FLOPs.
                if self._peak_flops and not self._run.dpo:
                    row["throughput/mfu"] = round(speed * flops / self._peak_flops, 6)
                yield row

    def _append(self, row: dict[str, float]) -> None:
        self._writer.claim.confirm()
        self._metrics.append(row)
        if any(name.startswith("eval/") for name in row):
            self._writer.update(final=self._metrics.final)
        if time.monotonic() - self._published_at > _PUBLISH_SECONDS:
            self._metrics.publish()
            self._published_at = time.monotonic()

    def _save(self, engine: Engine) -> None:
        self._writer.claim.confirm()
        # The curve first: a checkpoint must never be ahead of it.
        self._metrics.publish()
        self._await_seal()
        with self._shelf.saving(engine.step, engine.weights_sha256(), self._metrics.mark) as target:
            engine.save(target)
            self._writer.claim.confirm()
        self._shelf.prune(self._run.checkpoints.keep, self._guard.good_step, self._milestones)
        self._seal(engine.step)
        self._saved_at = time.monotonic()
        for entry in self._cache_entries:
            note_use(entry)

    def _seal(self, step: int) -> None:
        self._sealing = self._sealer.submit(self._shelf.seal, step, self._writer.claim.confirm)

    def _await_seal(self) -> None:
        if self._sealing:
            self._sealing.result()

    def _should_stop(self, step: int) -> bool:
        return self._stop.is_set() or step >= (self._job.stop_at or float("inf"))

    def _checkpoint_is_due(self, step: int) -> bool:
        policy = self._run.checkpoints
        overdue = policy.minutes and time.monotonic() - self._saved_at >= 60 * policy.minutes
        return bool(overdue) or self._is_milestone(step) or self._is_due(step, policy.every)

    def _evaluation_is_due(self, step: int) -> bool:
        is_due = step in self._evaluation_steps or self._is_milestone(step)
        return is_due and self._data.has_evaluation and not self._run.benchmark

    def _is_milestone(self, step: int) -> bool:
        return step == self._run.train.total_steps or step in self._milestones

    def _is_due(self, step: int, every: int | None) -> bool:
        return every is not None and step % every == 0 and not self._run.benchmark

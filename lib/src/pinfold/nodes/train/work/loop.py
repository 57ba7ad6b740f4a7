"""The training loop. Every rank runs it, and rank 0's supervisor makes its decisions.

A step's metrics are read while the next one runs, and a checkpoint is written while training goes
on. The loop catches up only at a step whose weights are needed.
"""

import contextlib
import time
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from pinfold.data.batching.prepare import Prepared
from pinfold.engines.engine import Engine, Pending, load_checkpoint
from pinfold.nodes.train.spec.job import RunJob
from pinfold.nodes.train.work.exporting import export
from pinfold.nodes.train.work.supervisor import Supervisor
from pinfold.nodes.train.work.watchdog import Watch
from pinfold.store.outages import deadline, patience
from pinfold.store.records import State
from pinfold.store.runs import NodeFolder, folder_of
from pinfold.worker.chores import Background
from pinfold.worker.leader import Ending
from pinfold.worker.ranks import Ranks


def train(
    job: RunJob, engine: Engine, data: Prepared, ranks: Ranks, supervisor: Supervisor
) -> Ending:
    """Train a run until it ends or stops. `supervisor` and the result are None except on rank 0."""
    return _Loop(job, engine, data, ranks, supervisor).train()


class _Update(NamedTuple):
    step: int
    started: float
    outcome: Future[tuple[dict[str, float], float]]
    """The step's metrics, and the time at which they arrived."""


class _Loop:
    def __init__(
        self, job: RunJob, engine: Engine, data: Prepared, ranks: Ranks, supervisor: Supervisor
    ) -> None:
        self._job, self._run = job, job.run
        self._engine = engine
        self._data = data
        self._ranks = ranks
        self._supervisor = supervisor
        self._reader, self._writer = Background("metrics"), Background("checkpoint")
        self._step = 0
        """The last step whose metrics have been recorded."""
        self._last_ended = 0.0

    def train(self) -> Ending:
        engine, ranks, supervisor = self._engine, self._ranks, self._supervisor
        with ranks.entered(lambda: supervisor.watchdog.running()):
            self._start()
            state = self._take_steps()
            self._await_checkpoint()
            ranks.decide(lambda: supervisor.end_steps(state, self._step))
            if state == "done" and self._run.benchmark:
                probes = engine.probe(self._data)
                ranks.decide(lambda: supervisor.writer.note(probes=probes))
            elif state == "done" and self._run.is_exported and not self._job.has_follow_up:
                self._export()
        return ranks.on_first(lambda: supervisor.ending(state, self._step))

    def _start(self) -> None:
        engine, ranks, supervisor = self._engine, self._ranks, self._supervisor
        if origin := ranks.decide(lambda: supervisor.origin()):
            folder, step, what = origin
            load_checkpoint(engine, NodeFolder.open(folder).checkpoints, step, what, ranks)
        else:
            engine.initialize()
        self._step, details = engine.step, engine.describe()
        evaluates, saves = ranks.decide(lambda: supervisor.begin(self._step, details))
        if evaluates:
            scores = self._evaluate(0)
            ranks.decide(lambda: supervisor.append({"step": 0, "tokens": 0} | scores))
        if saves:
            self._save(must_last=True)

    def _take_steps(self) -> State:
        ranks, supervisor = self._ranks, self._supervisor
        if ranks.decide(lambda: supervisor.stops_after(self._step)):
            return "stopped"
        behind: _Update | None = None
        with (
            ranks.entered(lambda: supervisor.tracking(self._step)),
            contextlib.closing(self._updates()) as updates,
        ):
            for step in range(self._step + 1, self._run.train.total_steps + 1):
                # A step that draws a batch may take far longer than one that uses it again.
                reuses = (step - 1) % self._run.objective_settings.steps_per_batch
                with self._watching("further update" if reuses else "step", step) as watch:
                    update, is_pending = next(updates)
                    if behind and not self._observe(behind):
                        return "diverged"
                    self._writer.check()
                    if is_pending and not ranks.decide(lambda: supervisor.needs_weights(step)):  # noqa: B023
                        # With no earlier step to await, this time says nothing of a step's length.
                        watch.is_whole, behind = behind is not None, update
                        continue
                    behind, _ = None, update.outcome.result()
                if state := self._with_weights(update):
                    return state
        return "done"

    def _with_weights(self, update: _Update) -> State | None:
        """Evaluate, export and save after a step, as due. Return a state if the attempt ends."""
        step, ranks, supervisor = update.step, self._ranks, self._supervisor
        is_evaluated = ranks.decide(lambda: supervisor.evaluates(step))
        scores = self._evaluate(step) if is_evaluated else {}
        with self._watching("step", step) as watch:
            watch.is_whole = False
            if not self._observe(update, scores):
                return "diverged"
        # Export before saving: a run that resumes after a step never comes back to it.
        if ranks.decide(lambda: supervisor.exports(step)):
            self._export()
        stops = ranks.decide(lambda: supervisor.stops_after(step))
        if ranks.decide(lambda: supervisor.saves(step, stops)):
            self._save(must_last=stops)
        return "stopped" if stops else None

    def _observe(self, update: _Update, scores: Mapping[str, float] = {}) -> bool:
        """Record a step's metrics, and return False if the run has diverged with this step."""
        values, ended = update.outcome.result()
        seconds = max(1e-6, ended - max(update.started, self._last_ended))
        self._step, self._last_ended = update.step, ended
        row = (update.step, values, seconds, scores)
        return self._ranks.decide(lambda: self._supervisor.observe(*row))

    def _updates(self) -> Generator[tuple[_Update, bool], None, None]:
        """Start each step's update, and yield it with whether it may still be under way."""
        engine, window = self._engine, self._run.execution.profiler
        is_profiled = window and self._ranks.rank == 0
        profiled = (
            range(window.start, window.start + window.steps) if window and is_profiled else ()
        )
        updates, first = engine.updates(self._data), self._step + 1
        with contextlib.ExitStack() as trace:
            for step in range(first, self._run.train.total_steps + 1):
                if step in profiled and (step == first or step - 1 not in profiled):
                    self._reader.wait()
                    folder = folder_of(self._job).location / "profile"
                    trace.enter_context(engine.profiling(trace.enter_context(folder.adding())))
                started = time.perf_counter()
                values = next(updates)
                outcome = self._reader.start(_read, values)
                if step in profiled and step + 1 not in profiled:
                    outcome.result()
                    trace.close()
                yield _Update(step, started, outcome), isinstance(values, Pending)

    def _evaluate(self, step: int) -> dict[str, float]:
        with self._watching("evaluation", step):
            return self._engine.evaluate(self._data)

    def _save(self, must_last: bool) -> None:
        engine, ranks, supervisor = self._engine, self._ranks, self._supervisor
        self._await_checkpoint()
        target = ranks.decide(lambda: supervisor.begin_saving(self._step, must_last))
        with self._watching("copy for a checkpoint", self._step):
            await_files = engine.save(target)

        def hashed() -> str:
            await_files()
            return engine.saved_sha256(target)

        def commit(watch: contextlib.AbstractContextManager[Watch]) -> None:
            with watch:
                supervisor.saver.commit(hashed)

        if ranks.rank:
            self._writer.start(await_files)
        else:
            supervisor.saver.copied()
            self._writer.start(commit, self._watching("checkpoint", self._step))

    def _await_checkpoint(self) -> None:
        self._writer.wait()
        # The other ranks wait here, and not in a collective that could time out.
        self._ranks.decide(lambda: None)

    def _export(self) -> None:
        self._ranks.decide(lambda: self._supervisor.await_publishing())
        with self._watching("export", self._step):
            export(
                self._engine, self._step, self._job, self._ranks, lambda: self._supervisor.writer
            )

    def _watching(self, kind: str, step: int) -> contextlib.AbstractContextManager[Watch]:
        if self._ranks.rank:
            return contextlib.nullcontext(Watch(kind, float("inf"), None))
        # An unreachable store has timeouts of its own, which a restart must not cut short.
        uses_store = kind.endswith(("checkpoint", "export"))
        at_least = uses_store * (patience() + deadline())
        return self._supervisor.watchdog.watching(kind, step, at_least)


def _read(values: Mapping[str, float]) -> tuple[dict[str, float], float]:
    return dict(values), time.perf_counter()

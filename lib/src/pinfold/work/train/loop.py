"""The training loop. Every rank runs it, and the first one's supervisor makes its decisions."""

import contextlib
import time
from collections.abc import Generator

from pinfold.data.prepare import Prepared
from pinfold.engines.engine import Engine, load_checkpoint
from pinfold.spec.job import RunJob
from pinfold.store.records import State
from pinfold.store.runs import NodeFolder, folder_of
from pinfold.work.train.exporting import export
from pinfold.work.train.supervisor import Supervisor
from pinfold.worker.leader import Ending
from pinfold.worker.ranks import Ranks


def train(
    job: RunJob, engine: Engine, data: Prepared, ranks: Ranks, supervisor: Supervisor
) -> Ending:
    """`supervisor` is None on every rank but the first, and so is the result."""
    return _Loop(job, engine, data, ranks, supervisor).train()


class _Loop:
    def __init__(
        self, job: RunJob, engine: Engine, data: Prepared, ranks: Ranks, supervisor: Supervisor
    ) -> None:
        self._job, self._run = job, job.run
        self._engine = engine
        self._data = data
        self._ranks = ranks
        self._supervisor = supervisor

    def train(self) -> Ending:
        engine, ranks, supervisor = self._engine, self._ranks, self._supervisor
        with ranks.entered(lambda: supervisor.sealing()):
            self._start()
            state = self._take_steps()
        ranks.decide(lambda: supervisor.end_steps(state, engine.step))
        if state == "done" and self._run.benchmark:
            probes = engine.probe(self._data)
            ranks.decide(lambda: supervisor.writer.note(probes=probes))
        elif state == "done" and self._run.is_exported:
            self._export()
        ranks.meet()
        return ranks.on_first(lambda: supervisor.ending(state, engine.step))

    def _start(self) -> None:
        engine, ranks, supervisor = self._engine, self._ranks, self._supervisor
        if origin := ranks.decide(lambda: supervisor.origin()):
            folder, step, what = origin
            load_checkpoint(engine, NodeFolder.open(folder).checkpoints, step, what, ranks)
        else:
            engine.initialize()
        details = engine.describe()
        evaluates, saves = ranks.decide(lambda: supervisor.begin(engine.step, details))
        if evaluates:
            scores = engine.evaluate(self._data)
            ranks.decide(lambda: supervisor.append({"step": 0, "tokens": 0} | scores))
        if saves:
            self._save()

    def _take_steps(self) -> State:
        if self._ranks.decide(lambda: self._supervisor.stops_after(self._engine.step)):
            return "stopped"
        with (
            self._ranks.entered(lambda: self._supervisor.tracking(self._engine.step)),
            contextlib.closing(self._timed_updates()) as updates,
        ):
            for values, seconds in updates:
                if state := self._after_update(values, seconds):
                    return state
        return "done"

    def _after_update(self, values: dict[str, float], seconds: float) -> State | None:
        """Returns the state in which the attempt ends here, if it does."""
        step, ranks, supervisor = self._engine.step, self._ranks, self._supervisor
        is_evaluated = ranks.decide(lambda: supervisor.evaluates(step))
        scores = self._engine.evaluate(self._data) if is_evaluated else {}
        if not ranks.decide(lambda: supervisor.observe(step, values, seconds, scores)):
            return "diverged"
        # Before the checkpoint: a run that resumes after a step never comes back to it.
        if ranks.decide(lambda: supervisor.exports(step)):
            self._export()
        stops = ranks.decide(lambda: supervisor.stops_after(step))
        if ranks.decide(lambda: supervisor.saves(step, stops)):
            self._save()
        return "stopped" if stops else None

    def _timed_updates(self) -> Generator[tuple[dict[str, float], float], None, None]:
        engine, window = self._engine, self._run.execution.profiler
        is_profiled = window and self._ranks.rank == 0
        profiled = (
            range(window.start, window.start + window.steps) if window and is_profiled else ()
        )
        updates = engine.updates(self._data)
        with contextlib.ExitStack() as trace:
            first = engine.step + 1
            for step in range(first, self._run.train.total_steps + 1):
                if step in profiled and (step == first or step - 1 not in profiled):
                    home = folder_of(self._job).location / "profile"
                    trace.enter_context(engine.profiling(trace.enter_context(home.adding())))
                started = time.perf_counter()
                values = next(updates)
                seconds = time.perf_counter() - started
                if step + 1 not in profiled:
                    trace.close()
                yield values, seconds

    def _save(self) -> None:
        step, sha256 = self._engine.step, self._engine.weights_sha256()
        with self._ranks.entered(lambda: self._supervisor.saving(step, sha256)) as target:
            self._engine.save(target)
        # The others wait here, and not in a collective that could time out.
        self._ranks.decide(lambda: None)

    def _export(self) -> None:
        export(self._engine, self._job, self._ranks, lambda: self._supervisor.writer)

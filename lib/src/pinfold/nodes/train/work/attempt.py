"""The work of a run's job: fetch inputs, open the engine on every rank, and train or export."""

import dataclasses
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from pinfold.data.shards import cached
from pinfold.data.tokens.corpus import TokenCache
from pinfold.engines.engine import RankInfo, check_pretrained, open_engine
from pinfold.guard import guarding
from pinfold.guard.order import seed_generators
from pinfold.guard.reports import denial_notice, merged
from pinfold.nodes.function.work.given import LocalInputs
from pinfold.nodes.train.spec.job import RunJob
from pinfold.nodes.train.work.exporting import export_checkpoint
from pinfold.nodes.train.work.guarded import guard_run
from pinfold.nodes.train.work.loop import train
from pinfold.nodes.train.work.stored_data import on_stored_copies
from pinfold.nodes.train.work.supervisor import Supervisor
from pinfold.objectives.base import objective_of, without_own_objective
from pinfold.preflight.devices import GPU_MEMORY_SHARE
from pinfold.spec.errors import PinfoldError
from pinfold.store.cache import cache_folder
from pinfold.store.leases import lease
from pinfold.store.location import Location
from pinfold.store.runs import FINAL_STATES, Store
from pinfold.worker.leader import Ending, WorkContext
from pinfold.worker.ranks import Ranks


class Training:
    def __init__(self, job: RunJob, scratch: Path) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
        # Keep the compiler's cache from being cleared, since a framework reads from it late.
        lease(cache_folder(job.run.traits.compiler))
        if job.placement.shared_cache:
            cached.share_through(Location.parse(job.placement.shared_cache))
        self._inputs = LocalInputs(job, scratch / "inputs")
        self._job = _with_stored_inputs(job, self._inputs, scratch)
        guard_run(self._job, scratch)

    def has_finished(self, attempt: WorkContext) -> bool:
        return not self._job_for(attempt).rewinds and attempt.writer.record["state"] in FINAL_STATES

    def carry_out(self, attempt: WorkContext) -> Ending:
        job = self._job_for(attempt)
        check_pretrained(job.run, job.inputs)
        record = attempt.writer.record
        try:
            ending = _work(job, attempt.ranks, lambda: attempt)
        finally:
            record["guard"] = merged([record.get("guard"), guarding.report()])
        self._inputs.check()
        notes = filter(None, [ending.message, denial_notice(record["guard"])])
        return dataclasses.replace(ending, message=" ".join(notes) or None)

    def follow(self, ranks: Ranks) -> None:
        _work(self._job, ranks, _only_on_first)

    def _job_for(self, attempt: WorkContext) -> RunJob:
        # The job has gone back to the chosen step once, and must not at every restart.
        return self._job.replace(step=None) if attempt.is_restart else self._job


def _work(job: RunJob, ranks: Ranks, attempt: Callable[[], WorkContext]) -> Ending:
    """Train or export, on every rank. Only rank 0 has an attempt, and only its ending counts."""
    for name in job.framework_modules:
        importlib.import_module(name)
    # Seed after those imports: they may draw random numbers, and a forked worker skips them.
    seed_generators(f"{job.run.train.seed:08x}")
    coordinator = ranks.decide(lambda: ranks.coordinator)
    folder, code = f"{job.store}/{job.id}", job.header["harness"].get("tree")
    place = RankInfo(job.placement, ranks.rank, coordinator, folder, code)
    with open_engine(job.run, place, job.engine) as engine:
        ranks.meet()
        if job.action == "export":
            export_checkpoint(engine, job, ranks, lambda: attempt().writer)
            return Ending("done")
        data = ranks.first_then_others(
            lambda: objective_of(job.run, _cache_of(job)).prepare(job.inputs)
        )

        def supervise() -> Supervisor:
            current = attempt()
            return Supervisor(job, data, current.writer, current.stop, on_stall=current.on_stall)

        return train(job, engine, data, ranks, ranks.on_first(supervise))


def _cache_of(job: RunJob) -> TokenCache:
    shared = job.placement.shared_cache
    return TokenCache(Location.parse(shared) if shared else None)


def _only_on_first() -> NoReturn:
    raise PinfoldError("Only rank 0 holds the run's claim.")


def _with_stored_inputs(job: RunJob, inputs: LocalInputs, folder: Path) -> RunJob:
    """Return the job with its run pointed at local copies of its inputs.

    Text that has been tokenized is not fetched: only its tokens are read.
    """
    store, run = Store.open(job.store), job.run
    copied = on_stored_copies(run, job.header, store, folder)
    if job.action == "train":
        # The guard is not on yet, so the experiment's own objective must not be imported.
        ready = objective_of(without_own_objective(copied), _cache_of(job)).tokenized_splits(
            job.inputs
        )
        copied = on_stored_copies(run, job.header, store, folder, run.data.sources.keys() - ready)
    return job.replace(run=copied.override(inputs.paths))

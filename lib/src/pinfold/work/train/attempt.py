"""A run as a worker's work: its inputs, its engine on every rank, and an attempt or an export."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from pinfold.data import cached
from pinfold.data.inputs import bring, require_digest
from pinfold.preflight.hardware import GPU_MEMORY_SHARE
from pinfold.spec.data import has_revision
from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import RunJob
from pinfold.store.cache import cache_folder
from pinfold.store.documents import digest
from pinfold.store.leases import lease
from pinfold.store.location import Location
from pinfold.store.objects import fetch_files
from pinfold.store.runs import FINAL_STATES, Store
from pinfold.work.train.exporting import export_checkpoint
from pinfold.work.train.follower import follow
from pinfold.work.train.mirror import open_mirrored
from pinfold.work.train.supervisor import Supervisor
from pinfold.worker.leader import Attempt, Ending


class Training:
    def __init__(self, job: RunJob, scratch: Path) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
        # A framework reads its compiled programs late.
        lease(cache_folder("inductor" if job.run.torch else "xla"))
        if job.placement.shared_cache:
            cached.share_through(Location.parse(job.placement.shared_cache))
        self._job = _with_stored_inputs(job, scratch)

    def has_finished(self, attempt: Attempt) -> bool:
        return not self._job_for(attempt).rewinds and attempt.writer.record["state"] in FINAL_STATES

    def carry_out(self, attempt: Attempt) -> Ending:
        job, writer = self._job_for(attempt), attempt.writer
        with open_mirrored(job, attempt.gang) as engine:
            if job.action == "export":
                export_checkpoint(engine, job, writer)
                return Ending(writer.record["state"])
            supervisor = Supervisor(job, writer, attempt.stop)
            # After rank 0, so that the others find the tokens in the shared cache.
            with attempt.gang.all_doing("prepare"):
                pass
            state, message, fields = supervisor.train(engine)
            step = writer.attempt["end_step"] = engine.step
        return Ending(state, message, fields, is_paused=bool(job.stop_at and step >= job.stop_at))

    def follow(self, rank: int, before_exit: Callable[[], object]) -> NoReturn:
        follow(self._job, rank, before_exit)

    def _job_for(self, attempt: Attempt) -> RunJob:
        # The job has gone back to the chosen step once, and must not at every restart.
        return self._job.replace(step=None) if attempt.is_restart else self._job


def _with_stored_inputs(job: RunJob, folder: Path) -> RunJob:
    """On the store's copies of its tokenizer and data: the launcher's may be far off, or edited."""
    store, closure = Store.open(job.store), job.header["closure"]
    changes: dict[str, object] = {}
    if fetch_files(store, closure["tokenizer"], folder / "tokenizer"):
        changes["data.tokenizer"] = str(folder / "tokenizer")
        is_named_by_content = not has_revision(job.run.data.tokenizer)
        if is_named_by_content and digest(closure["tokenizer"]) != job.inputs["tokenizer"]:
            raise PinfoldError("The tokenizer changed while the run was launched. Launch again.")
    for split, source in job.run.data.sources.items():
        if closure.get(split) and job.action == "train":
            fetch_files(store, closure[split], folder / split)
            changes[f"data.{split}"] = source.replace(
                path=str(folder / split), tokens=source.tokens, pairs=source.pairs, all_files=True
            )
    for name, path in (job.run.get("torch.inputs") or {}).items():
        key = f"inputs.{name}"
        copy = changes[f"torch.{key}"] = bring(path, store, closure[key], folder / key)
        require_digest(name, path, copy, job.inputs[key])
    return job.replace(run=job.run.override(changes))

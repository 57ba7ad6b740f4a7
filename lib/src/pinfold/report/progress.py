"""A run's progress on standard error: one live line in a terminal, plain lines in a pipe."""

import contextlib
import shutil
import sys
import time

from pinfold.report.tables import duration
from pinfold.spec.job import Job
from pinfold.store.runs import Status, Store

_PIPED_SECONDS = 5.0
_REMOTE_SECONDS = 5.0


class Progress:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._live = sys.stderr.isatty()
        self._shown = ("", "", "")
        self._shown_at = self._read_at = 0.0

    def __call__(self, job: Job, ended: bool) -> None:
        # Neither a closed pipe or terminal nor a store that is away for a moment may end a run.
        with contextlib.suppress(Exception):
            self._show(job, ended)

    def _show(self, job: Job, ended: bool) -> None:
        now = time.monotonic()
        if not (ended or self._store.location.local or now - self._read_at > _REMOTE_SECONDS):
            return
        self._read_at = now
        status = self._store.run(job.id).status()
        phase = _phase(job, status, ended)
        if phase == "finishing":
            return
        line = f"{job.run.label}  {phase}  {_figures(job, status, phase)}".rstrip()
        if self._live:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{line[:width]}", end="\n" if ended else "", file=sys.stderr, flush=True)
        elif self._shown[:2] != (job.id, phase) or (
            line != self._shown[2] and now - self._shown_at > _PIPED_SECONDS
        ):
            print(line, file=sys.stderr, flush=True)
            self._shown, self._shown_at = (job.id, phase, line), now


def _phase(job: Job, status: Status, ended: bool) -> str:
    if job.action == "export":
        return "export ended" if ended else "exporting"
    if ended:
        return status.state
    attempts = status.record["attempts"] if status.record else []
    if status.state == "running" and attempts and attempts[-1]["outcome"] == "running":
        return str(attempts[-1].get("phase", "starting"))
    return "finishing" if status.state in ("done", "diverged") and job.step is None else "starting"


def _figures(job: Job, status: Status, phase: str) -> str:
    if phase == "starting" or job.action == "export" or not status.step:
        return ""
    train, metrics = job.run.train, status.metrics
    parts = [f"step {status.step}/{train.total_steps}"]
    for name in ("train/loss", "eval/loss"):
        if metrics.get(name) is not None:
            parts.append(f"{name} {metrics[name]:.4f}")
    # An attempt's first step includes compiling, so its speed says nothing of the time left.
    compiled = (
        status.record and status.step > status.record["attempts"][-1].get("start_step", 0) + 1
    )
    if phase == "training" and compiled and (speed := metrics.get("throughput/tokens_per_second")):
        left = (train.total_steps - status.step) * train.tokens_per_step / speed
        parts.append(f"{speed:,.0f} tokens/s  {duration(left)} left")
    return "  ".join(parts)

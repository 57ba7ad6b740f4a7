"""Progress on standard error: a live line for each run in a terminal, plain lines in a pipe."""

import contextlib
import shutil
import sys
import time

from pinfold.analysis.tables import printable, rounded
from pinfold.spec.durations import duration, time_left
from pinfold.spec.job import Job
from pinfold.store.records import Attempt
from pinfold.store.runs import Status
from pinfold.store.tasks import Report, TaskBoard

CLEAR = "\r\x1b[J"
_PIPED_SECONDS = 5.0
"""The least time between a run's progress lines in one phase, when output is not a terminal."""


class Progress:
    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._shown: dict[str, tuple[str, str, float]] = {}
        """Each run's phase, its line, and when that line was printed, by run id."""

    def show(self, job: Job, status: Status, ended: bool) -> None:
        phase = phase_of(job, status, ended)
        if phase != "finishing":
            line = f"{job.node.label}  {phase}  {_figures(job, status, phase)}".rstrip()
            with contextlib.suppress(OSError):  # A closed pipe or terminal must not end a run.
                (self._redraw if self._live else self._print)(job.id, phase, line, ended)

    def _print(self, run_id: str, phase: str, line: str, ended: bool) -> None:
        last_phase, last_line, at = self._shown.get(run_id, ("", "", 0.0))
        if phase != last_phase or (line != last_line and time.monotonic() - at > _PIPED_SECONDS):
            self._shown[run_id] = (phase, line, time.monotonic())
            print(line, file=sys.stderr, flush=True)

    def _redraw(self, run_id: str, phase: str, line: str, ended: bool) -> None:
        """Redraw the live lines, leaving the cursor on the first so a message overwrites them."""
        self._shown[run_id] = (phase, line, 0.0)
        lasting = f"{self._shown.pop(run_id)[1]}\n" if ended else ""
        size = shutil.get_terminal_size()
        lines = [_fitted(text, size.columns - 1) for _, text, _ in self._shown.values()]
        lines = lines[: size.lines - 1]
        block = "".join(f"{text}\n" for text in lines) + (f"\x1b[{len(lines)}A" if lines else "")
        print(f"{CLEAR}{lasting}{block}", end="", file=sys.stderr, flush=True)


def _fitted(line: str, width: int) -> str:
    """Shorten a line to the width, dropping any field that would be cut."""
    return line if len(line) <= width else line[: width + 2].rsplit("  ", 1)[0][:width]


def phase_of(job: Job, status: Status, ended: bool) -> str:
    """Return what a job is doing, in a word or two, such as `queued` or `exporting`."""
    if job.is_follow_up:
        return "export ended" if ended else "exporting"
    if ended:
        return status.state
    if status.job and status.job["state"] == "queued" and status.state == "running":
        return "queued"
    attempts = status.record["attempts"] if status.record else []
    last: Attempt = attempts[-1] if attempts else {"outcome": "planned"}
    # A worker that was killed leaves its attempt open, until the next one starts.
    is_current = not status.job or last.get("submission") == status.job["submission"]
    if status.state == "running" and last.get("outcome") == "running" and is_current:
        return str(last.get("phase", "starting"))
    if status.state == "running" and job.placement.tasks and _reports(job, status):
        return "sharding"
    return "finishing" if status.state in ("done", "diverged") and not job.rewinds else "starting"


def _reports(job: Job, status: Status) -> list[Report]:
    return TaskBoard.of(job, status.job["submission"] if status.job else None).reports()


def _shards(job: Job, status: Status) -> str:
    if not (reports := _reports(job, status)):
        return ""
    tasks, done = job.placement.tasks or 1, sum(report["shards_done"] for report in reports)
    shares = sum(report["share"] for report in reports)
    parts = [f"{done}/{sum(report['shards'] for report in reports)} shards"]
    parts += [f"{len(reports)} of {tasks} tasks begun"] if len(reports) < tasks else []
    return "  ".join(
        [*parts, time_left(max(report["seconds"] for report in reports), shares / tasks)]
    )


def _figures(job: Job, status: Status, phase: str) -> str:
    if phase == "queued" and status.job:
        return printable(status.job["detail"])
    if phase == "sharding":
        return _shards(job, status)
    if not job.steps or phase == "starting" or not status.step:
        return ""
    metrics = status.metrics
    parts = [f"step {status.step}/{job.steps}"]
    # The loss of RL does not show how well it learns.
    name = next((name for name in ("reward", "teacher_kl") if f"train/{name}" in metrics), "loss")
    trained, held_out = (metrics.get(f"{side}/{name}") for side in ("train", "eval"))
    parts += [f"{name} {trained:.4f}"] if trained is not None else []
    # An attempt's first step includes compiling, so its speed says nothing of the time left.
    compiled = (
        status.record and status.step > status.record["attempts"][-1].get("start_step", 0) + 1
    )
    if phase == "training" and compiled and (speed := metrics.get("throughput/tokens_per_second")):
        left = (job.steps - status.step) * (metrics.get("throughput/step_seconds") or 0)
        parts += [f"{duration(left)} left", f"{rounded(speed)} tokens/s"]
    # Last, since a narrow terminal drops what does not fit.
    parts += [f"eval {held_out:.4f}"] if held_out is not None else []
    return "  ".join(parts)

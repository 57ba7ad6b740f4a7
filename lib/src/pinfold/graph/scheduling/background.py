"""The background launcher, which `--detach` starts if some jobs cannot be submitted at once."""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from pinfold.backends import close_backends
from pinfold.backends.submitting import live_status, waiter
from pinfold.graph.context import LaunchContext
from pinfold.graph.describing import describe
from pinfold.graph.planning.refusals import load_code
from pinfold.graph.scheduling.cores import has_room
from pinfold.graph.scheduling.frontier import Frontier
from pinfold.graph.scheduling.interrupts import Interrupts
from pinfold.graph.scheduling.scheduler import Scheduler
from pinfold.project.pins import harness
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.job import Job, job_from_dict
from pinfold.spec.secrets import secret_values
from pinfold.store.cache import cache_folder
from pinfold.store.claims import Claim
from pinfold.store.launches import Ledger
from pinfold.store.location import Location
from pinfold.store.runs import NodeFolder, Status, folder_of

_FIRST_START_SECONDS = 30.0
_log = logging.getLogger("pinfold.background")


def is_needed(scheduler: Scheduler, jobs: Sequence[Job]) -> bool:
    """Return whether a process must stay behind, since not every job can be submitted at once."""
    cluster = scheduler.cluster
    is_crowded = not all(has_room(cluster, jobs[:n], job) for n, job in enumerate(jobs))
    queues = is_crowded or (cluster.stagger and len(jobs) > 1)
    waits = scheduler.after or scheduler.has_waiting_nodes or any(job.has_follow_up for job in jobs)
    return bool(jobs) and bool(not cluster.has_queue or waits or queues)


class BackgroundLauncher(TypedDict):
    pid: int
    log: str


def start(scheduler: Scheduler, jobs: Sequence[Job]) -> BackgroundLauncher:
    """Start a background launcher, and return its process id and the path of its log.

    It gets the jobs and reads the code at once, so later edits to the experiment change nothing.
    """
    settings = Path(sys.prefix, "pyvenv.cfg")
    if settings.exists() and "extends-environment" in settings.read_text("utf-8"):
        raise InputError(
            "This launch cannot go on in the background: uv deletes the environment of --with and "
            "--with-editable when the command ends. Leave out --detach."
        )
    order = {
        "context": scheduler.context.to_dict(),
        "after": scheduler.after,
        "jobs": [job.to_dict() for job in jobs],
        "frontier": scheduler.frontier and scheduler.frontier.to_dict(),
    }
    log = cache_folder("launchers") / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    earlier_attempts = [_count_attempts(folder_of(job).status()) for job in jobs]
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    if process.stdin:
        with process.stdin:
            process.stdin.write(json.dumps(order).encode())
    _log.info("Process %d goes on with the scheduler. Its log is %s.", process.pid, log)
    # Wait, so that a `status` straight after this finds the nodes waiting or the first one started.
    deadline = time.monotonic() + _FIRST_START_SECONDS
    last = _unstarted(scheduler, jobs)[-1]
    while process.poll() is None and time.monotonic() < deadline:
        if scheduler.after and waiter(last):
            break
        if any(map(_has_started, jobs, earlier_attempts)):
            break
        time.sleep(0.25)
    if process.poll():
        raise PinfoldError(f"The background launcher has failed. Its log is {log}.")
    return {"pid": process.pid, "log": str(log)}


def _count_attempts(status: Status) -> int:
    return len(status.record["attempts"]) if status.record else 0


def _has_started(job: Job, earlier_attempts: int) -> bool:
    """Return whether a job is running, or has made a new attempt that is already over."""
    status = live_status(folder_of(job))
    return status.state == "running" or _count_attempts(status) > earlier_attempts


def _unstarted(scheduler: Scheduler, jobs: Sequence[Job]) -> list[NodeFolder]:
    waiting = (
        map(scheduler.frontier.folder, scheduler.frontier.waiting) if scheduler.frontier else ()
    )
    return [*map(folder_of, jobs), *waiting]


class _Marks:
    """Claims that tell `status` which nodes this process has yet to start."""

    def __init__(self) -> None:
        self._held: dict[Location, Claim | None] = {}

    def set(self, folders: Sequence[NodeFolder]) -> None:
        wanted = [folder.store.waiting(folder.location.name) for folder in folders]
        for place in wanted:
            if place in self._held:
                continue
            if claim := self._held.setdefault(place, Claim.acquire(place)):
                claim.keep_alive(on_lost=lambda: None)
        for place in self._held.keys() - set(wanted):
            if claim := self._held.pop(place):
                claim.release()


class _Ends:
    def show(self, job: Job, status: Status, ended: bool) -> None:
        if ended:
            _log.info("%s: %s. %s", job.node.label, status.state, status.message or "")


def _read_code(context: LaunchContext, frontier: Frontier | None) -> None:
    """Read all code at start-up, because the files may be edited while the launcher waits."""
    harness.wheel()
    sys.path.insert(0, str(context.project.folder))
    context.lab, context.modules.files  # noqa: B018  (each is cached once it has been read)
    waiting = [frontier.graph.nodes[name] for name in frontier.waiting] if frontier else []
    load_code(context, waiting)


def _report_to_ledger(context: LaunchContext, frontier: Frontier | None) -> None:
    """Add the nodes that this process has planned, among them the conclusions of searches."""
    if context.launch_id and frontier:
        summaries = [describe(context, plan) for plan in frontier.plans()]
        ledger, secrets = Ledger(context.store), secret_values(context.cluster.secrets)
        ledger.write_end(context.launch_id, "background", "detached", summaries, secrets)


def _main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("pinfold").setLevel(logging.INFO)
    order = json.load(sys.stdin)
    context, marks = LaunchContext.from_dict(order["context"]), _Marks()
    frontier = order["frontier"] and Frontier.from_dict(context, order["frontier"])
    scheduler = Scheduler(context, Interrupts(), _Ends(), order["after"], frontier)
    jobs = list(map(job_from_dict, order["jobs"]))
    try:
        _read_code(context, frontier)
        marks.set(_unstarted(scheduler, jobs))
        scheduler.run(
            jobs,
            wait=not context.cluster.has_queue,
            on_change=lambda pending: marks.set(_unstarted(scheduler, pending)),
        )
        _report_to_ledger(context, frontier)
        marks.set([])
    except (PinfoldError, OSError) as error:
        sys.exit(f"error: {error}")
    finally:
        close_backends()
    for node_id, failure in scheduler.failures.items():
        _log.error("error: %s: %s", node_id, failure)


if __name__ == "__main__":
    _main()

"""`--detach`, for a sweep that has yet to wait for something: a launcher with no terminal."""

import json
import logging
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from pinfold.dispatch.backends import close_backends
from pinfold.dispatch.interrupts import Interrupts
from pinfold.dispatch.sweep import Sweep, run_limit
from pinfold.pins import harness
from pinfold.pins.lock import Lock
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import Job
from pinfold.store.claims import Claim
from pinfold.store.runs import Status, Store

_log = logging.getLogger("pinfold.background")


def is_needed(sweep: Sweep, jobs: Sequence[Job]) -> bool:
    """Otherwise the scheduler can have every job at once, and no process need stay."""
    cluster = sweep.cluster
    queues = len(jobs) > (run_limit(cluster) or len(jobs)) or (cluster.stagger and len(jobs) > 1)
    return bool(jobs) and bool(cluster.backend == "local" or sweep.after or queues)


def start(sweep: Sweep, jobs: Sequence[Job], log: Path) -> subprocess.Popen[bytes]:
    """It gets the jobs as they are now, so editing the experiment changes nothing."""
    order = {
        "store": str(sweep.store.location),
        "cluster": sweep.cluster.to_dict(),
        "lock": str(sweep.lock),
        "after": sweep.after,
        "force": sweep.force,
        "jobs": [job.to_dict() for job in jobs],
    }
    log.parent.mkdir(parents=True, exist_ok=True)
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
    return process


class _Ends:
    def show(self, job: Job, status: Status, ended: bool) -> None:
        if ended:
            _log.info("%s: %s. %s", job.run.label, status.state, status.message or "")


def _main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("pinfold").setLevel(logging.INFO)
    harness.wheel()  # Now: hours on, a bump may have replaced the installed files.
    order = json.load(sys.stdin)
    cluster, lock = Cluster.from_dict(order["cluster"]), Lock.parse(order["lock"], "the lock")
    store = Store.open(order["store"])
    sweep = Sweep(store, cluster, lock, Interrupts(), _Ends(), order["after"], order["force"])
    jobs = [Job.from_dict(job) for job in order["jobs"]]
    try:
        marks = {job.id: Claim.acquire(sweep.store.waiting(job.id)) for job in jobs}
        held = {run_id: mark for run_id, mark in marks.items() if mark}
        for mark in held.values():
            mark.keep_alive(on_lost=lambda: None)
        sweep.run(
            jobs,
            wait=cluster.backend == "local",
            on_start=lambda job: held[job.id].release() if job.id in held else None,
        )
    except (PinfoldError, OSError) as error:
        sys.exit(f"error: {error}")
    finally:
        close_backends()
    for run_id, failure in sweep.failures.items():
        _log.error("error: %s: %s", run_id, failure)


if __name__ == "__main__":
    _main()

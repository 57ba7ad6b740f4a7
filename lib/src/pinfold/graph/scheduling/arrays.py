"""Which functions go to a scheduler together, as one array with a task for each."""

from collections.abc import Iterable, Iterator

from pinfold.backends import SchedulerError
from pinfold.backends.submitting import Request, Submission
from pinfold.spec.cluster import Cluster
from pinfold.spec.declarations import declared_values
from pinfold.spec.job import Job
from pinfold.spec.startup import Startup
from pinfold.store.runs import folder_of

_MOST_TASKS = 500
"""The most functions in one array. Slurm's default limit is 1,001."""


def array_room(cluster: Cluster, active: int) -> int:
    """Return how many functions the next array may hold, beside this many jobs."""
    if cluster.stagger:  # An array would start its tasks together, and not staggered.
        return 1
    return min(_MOST_TASKS, cluster.max_runs - active) if cluster.max_runs else _MOST_TASKS


def jobs_like(job: Job, pending: Iterable[Job]) -> Iterator[Job]:
    """Yield the other jobs that ask the same of the scheduler, and of the host that they get."""
    if job.array_needs is None or job.launcher:
        return
    needs = _needs(job)
    for other in pending:
        if other.id != job.id and not other.launcher and _needs(other) == needs:
            yield other


def request_if_free(job: Job) -> Request | None:
    """Return the request for a job, unless a worker or a scheduler may still have its node."""
    folder = folder_of(job)
    earlier, last = folder.submissions.count(), Submission.latest(folder)
    try:
        is_free = not (last and last.is_live()) and folder.status().state != "running"
    except SchedulerError:  # The error is reported when the job is started on its own.
        return None
    return Request(job, folder, earlier) if is_free else None


def _needs(job: Job) -> list[object]:
    tools = declared_values(type(job.node), job.inputs, "tools")
    placement = vars(job.placement) | {"gang": None}
    return [
        job.array_needs,
        placement,
        job.store,
        job.secrets,
        tools,
        job.supplies,
        Startup.of(job),
    ]

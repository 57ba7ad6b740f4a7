"""Which functions go to a scheduler together, as one array with a task for each."""

from pinfold.backends import SchedulerError
from pinfold.backends.submitting import Request, Submission
from pinfold.spec.cluster import Cluster
from pinfold.spec.declarations import split_key
from pinfold.spec.job import ArtifactJob, Job
from pinfold.spec.startup import Startup
from pinfold.store.runs import folder_of

_MOST_TASKS = 500
"""The most functions in one array. Slurm's default limit is 1,001."""


def array_room(cluster: Cluster, active: int) -> int:
    """Return how many functions the next array may hold, beside this many jobs."""
    if cluster.stagger:  # It asks for starts that are apart.
        return 1
    return min(_MOST_TASKS, cluster.max_runs - active) if cluster.max_runs else _MOST_TASKS


def can_share_array(job: Job, other: Job) -> bool:
    """Return whether two jobs ask the same of the scheduler, and of the node that they get."""
    if job.id == other.id or not (_is_small(job) and _is_small(other)):
        return False
    return _needs(job) == _needs(other)


def request_if_free(job: Job) -> Request | None:
    """Return the request for a job, unless a worker or a scheduler may still have its node."""
    folder = folder_of(job)
    earlier, last = folder.submissions.count(), Submission.latest(folder)
    try:
        is_free = not (last and last.is_live()) and folder.status().state != "running"
    except SchedulerError:  # The job's own turn reports it.
        return None
    return Request(job, folder, earlier) if is_free else None


def _is_small(job: Job) -> bool:
    is_function = isinstance(job, ArtifactJob) and job.action == "build" and not job.launcher
    return is_function and job.placement.platform == "cpu"


def _needs(job: Job) -> list[object]:
    tools = {key: value for key, value in job.inputs.items() if split_key(key)[0] == "tools"}
    placement = vars(job.placement) | {"gang": None}
    return [job.node.get("resources"), placement, job.store, job.secrets, tools, Startup.of(job)]

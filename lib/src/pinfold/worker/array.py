"""One task of an array, which makes a share of one node, or one of several functions.

The tasks never communicate. Among those that share a node, one goes on to write its record.
"""

from collections.abc import Callable
from typing import Protocol

from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import BUSY_EXIT_CODE, INTERRUPTED_EXIT_CODE, TASK_PREFIX, Job, job_from_dict
from pinfold.store.documents import read_document
from pinfold.store.runs import Store, folder_of
from pinfold.store.tasks import TaskBoard
from pinfold.worker.leader import Leader, Work, current_submission
from pinfold.worker.log import logging_to
from pinfold.worker.stopping import Stop


class ArrayWork(Work, Protocol):
    def do_share(self, task: int, stop: Stop) -> bool:
        """Make this task's share, and return False if that failed. `carry_out` then says why."""


def job_of_task(array: Job, task: int) -> Job:
    """Return the job of one task, in an array that has a task for each of several functions."""
    node, number = list((array.array or {}).items())[task]
    file = Store.open(array.store).artifacts.run(node).submissions.job_file(number)
    if not (stored := read_document(file, ["job"])):
        raise PinfoldError(f"This node does not see the store {array.store}.")
    return job_from_dict(stored["job"])


def run_function(job: Job, work: Work, report: Callable[[str], object]) -> int:
    """Run one function of an array, and return its task's exit code."""
    opening = f"{TASK_PREFIX}{job.node.label}: "
    return _lead(job, work, lambda message: report(opening + message))


def run_task(job: Job, work: ArrayWork, task: int, report: Callable[[str], object]) -> int:
    """Make one share of a node, and return its task's exit code."""
    folder, board, stop = folder_of(job), TaskBoard.of(job), Stop()
    if not (submission := current_submission(job)) or board.is_closed_to(task):
        return 0
    stop.listen(folder.stop_request)
    with logging_to(folder.log(submission["attempts_before"] + 1, task + 1), job.secrets):
        has_succeeded = work.do_share(task, stop)
    if stop.is_set():
        return 0 if stop.cause == "request" else INTERRUPTED_EXIT_CODE
    is_last = sum(progress["is_done"] for progress in board.reports()) == job.placement.tasks
    if (has_succeeded and not is_last) or not board.close(task):
        return 0
    return _lead(job, work, report)


def _lead(job: Job, work: Work, report: Callable[[str], object]) -> int:
    """Finish a node, and return an exit code that is 0 if the record holds its failure.

    After any other code, a scheduler would retry the task or end the rest of its array.
    """
    code = Leader(job, work, report).lead()
    return 0 if code == BUSY_EXIT_CODE or folder_of(job).status().state == "failed" else code

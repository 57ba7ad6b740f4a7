"""Stopping nodes from the outside, and waiting for them to end."""

import contextlib
import logging
import time
from collections.abc import Sequence

from pinfold.backends import SchedulerError
from pinfold.backends.submitting import Submission, live_status, waiter
from pinfold.graph.context import LaunchContext
from pinfold.graph.describing import other_nodes
from pinfold.graph.planning.plans import AnyPlan, Waiting
from pinfold.spec.errors import PinfoldError
from pinfold.store.runs import FINAL_STATES

_STOP_WAIT_SECONDS = 600.0
_CANCEL_SECONDS = 5.0
_log = logging.getLogger(__name__)


def stop_nodes(context: LaunchContext, plans: Sequence[AnyPlan]) -> bool:
    """Stop nodes, even those that a launcher has yet to start. Return False if any goes on."""
    plans = [plan for plan in plans if plan.node.has_job or _is_growing(plan)]
    is_mistaken = False
    if all(live_status(plan.folder).state != "running" for plan in plans):
        runs, artifacts = other_nodes(context, plans)
        for other in (*runs, *artifacts):
            if other["state"] != "running":
                continue
            is_mistaken = True
            _log.warning(
                "warning: %s was launched with other options, and goes on. Stop it with --only %s.",
                *(other["name"], other["id"]),
            )
    # Stop dependents first, so that a node that ends meanwhile starts nothing.
    for plan in reversed(plans):
        # A damaged artifact is `done` until its worker starts.
        if not plan.node.trains or plan.folder.status().state not in FINAL_STATES:
            if waiter(plan.folder):
                is_mistaken = False
                _log.info("%s was waiting, and will not start.", plan.node.label)
            plan.folder.store.request_stop(plan.id)
    deadline = time.monotonic() + _STOP_WAIT_SECONDS
    started = [plan for plan in plans if not isinstance(plan, Waiting)]
    while running := [p for p in started if not _has_stopped(p, time.monotonic() > deadline)]:
        if time.monotonic() > deadline + _CANCEL_SECONDS:
            _log.warning("%s has yet to stop.", ", ".join(plan.node.label for plan in running))
            break
        time.sleep(1 if context.cluster.has_queue else 0.25)
    _cancel_arrays(started)
    return not (running or is_mistaken)


def _is_growing(plan: AnyPlan) -> bool:
    return plan.node.grows and isinstance(plan, Waiting)


def _cancel_arrays(plans: Sequence[AnyPlan]) -> None:
    latest = filter(None, (Submission.latest(plan.folder) for plan in plans))
    arrays = {submission.id: submission for submission in latest if "array" in submission.document}
    for submission in arrays.values():
        # Its tasks would only start, find that they were stopped, and end.
        with contextlib.suppress(SchedulerError):
            submission.cancel_array_if_ended()


def is_under_way(plan: AnyPlan) -> bool:
    return live_status(plan.folder).state == "running" or bool(waiter(plan.folder))


def _has_stopped(plan: AnyPlan, out_of_patience: bool) -> bool:
    """Return whether a node has stopped, and cancel its job if waiting is of no use.

    A job that is at work gets time to save a checkpoint, or to complete its log.
    """
    submission = Submission.latest(plan.folder)
    try:
        if not submission or not (job_status := submission.poll()).is_live:
            return live_status(plan.folder).state != "running"
        attempts = submission.attempts()
        is_working = attempts and ("phase" in attempts[-1] or attempts[-1]["outcome"] != "running")
        if out_of_patience or job_status.state == "queued" or not is_working:
            submission.cancel()
    except SchedulerError as error:
        if submission and submission.worker_has_left():
            return plan.folder.status().state != "running"
        raise PinfoldError(
            f"{error} {plan.node.label} will find the request to stop in the store."
        ) from error
    return False

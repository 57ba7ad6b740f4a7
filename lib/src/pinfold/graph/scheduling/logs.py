"""Reading a node's logs, as they grow if need be."""

import codecs
import logging
import time
from collections.abc import Iterator

from pinfold.backends.submitting import Submission, live_status
from pinfold.graph.planning.plans import AnyPlan
from pinfold.spec.errors import InputError

FOLLOW_SECONDS = 0.5
ASK_SCHEDULER_SECONDS = 5.0
_log = logging.getLogger(__name__)


def job_output(plan: AnyPlan) -> str:
    submission = Submission.latest(plan.folder)
    if not (output := submission.output() if submission else ""):
        _log.info("No job of %s has printed anything outside its logs.", plan.node.label)
    return output


def log_pieces(
    plan: AnyPlan, attempt: int | None = None, rank: int = 0, follow: bool = False
) -> Iterator[str]:
    """Yield an attempt's log, by default the latest. `follow` goes on into later attempts."""
    submission, attempts, label = (
        Submission.latest(plan.folder),
        plan.folder.attempts(),
        plan.node.label,
    )
    if attempt and attempt > len(attempts):
        raise InputError(f"{label} has had {len(attempts)} attempts, so there is no {attempt}.")
    number = attempt or len(attempts)
    if submission and not attempt and submission.document["action"] != "export":
        number = max(number, submission.document["attempts_before"] + 1)
    # The tasks of an array have the ranks from 1 on.
    is_over = 0 < number <= len(attempts) and not plan.folder.log(number, rank).exists()
    if is_over and rank >= (ranks := len(attempts[number - 1].get("hosts", "0"))):
        raise InputError(f"The last rank of {label}'s attempt {number} is {ranks - 1}.")
    yield from _read_from(plan, max(1, number), rank, follow, onward=not attempt)
    if submission and number > len(plan.folder.attempts()):
        _log.info("No worker has started in job %s. Its own output, if any:", submission.id)
        yield submission.output()


def _read_from(plan: AnyPlan, attempt: int, rank: int, follow: bool, onward: bool) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offset = 0
    while True:
        has_worker = plan.folder.status().state == "running"
        is_live = follow and (has_worker or live_status(plan.folder).state == "running")
        is_last = attempt >= len(plan.folder.attempts())
        file = plan.folder.log(attempt, rank)
        content = file.read(offset) if file.exists() else b""
        offset += len(content)
        yield decoder.decode(content)
        if follow and onward and not is_last:
            attempt, offset = attempt + 1, 0
        elif is_live and is_last:
            time.sleep(FOLLOW_SECONDS if has_worker else ASK_SCHEDULER_SECONDS)
        else:
            return

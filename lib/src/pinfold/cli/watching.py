"""The verbs that work on runs from the outside: `status`, `logs` and `stop`."""

import codecs
import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from pinfold.cli.frame import Result
from pinfold.cli.options import Options
from pinfold.cli.selection import Selection, distinct, rank, summary
from pinfold.dispatch.backends import SchedulerError
from pinfold.dispatch.plan import Plan
from pinfold.dispatch.submitting import Submission, live_status, waiter
from pinfold.report.runs import describe_run, results_table
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.store.documents import Document
from pinfold.store.runs import FINAL_STATES

_STOP_WAIT_SECONDS = 600.0
_FOLLOW_SECONDS = 0.5
_ASK_SCHEDULER_SECONDS = 5.0
_log = logging.getLogger(__name__)


def status(selection: Selection) -> Result:
    """The selected runs, then the experiment's others: under other settings, or an earlier pin."""
    plans = selection.plans()
    runs = [selection.describe(plan) for plan in plans]
    others = [] if selection.options.only else _other_runs(selection, plans)
    text = results_table(runs, summary(plans, runs))
    if others:
        # Why a run once failed is news only when that run is asked about.
        quiet = [
            run | {"message": None}
            if run["id"] != run["name"] and run["state"] != "running"
            else run
            for run in others
        ]
        text += "\n\nOther runs in this store, which --only ID reaches:\n"
        text += results_table(quiet, with_origin=True)
    return Result(text, {"runs": runs, "ranking": rank(plans, runs), "other_runs": others})


def _other_runs(selection: Selection, plans: Sequence[Plan]) -> list[Document]:
    others = []
    for run_id in sorted(set(selection.store.run_ids()) - {plan.id for plan in plans}):
        folder = selection.store.run(run_id)
        found = live_status(folder)
        header = found.record or {"id": run_id, "name": (found.job or {}).get("run") or run_id}
        if header.get("experiment", selection.project.name) == selection.project.name:
            others.append(describe_run(header, folder, found))
    return sorted(others, key=lambda run: run["name"])


def logs(selection: Selection) -> Result:
    options = selection.options
    plans = distinct(selection.plans())
    while options["follow"] and any(waiter(plan.folder) for plan in plans[:1]):
        time.sleep(_FOLLOW_SECONDS if selection.store.location.local else _ASK_SCHEDULER_SECONDS)
    if not any(plan.folder.logs.names() or plan.folder.submissions.count() for plan in plans):
        if any(waiter(plan.folder) for plan in plans):
            raise InputError("These runs are waiting to start. Add --follow to wait with them.")
        raise InputError("These runs have no logs yet. Give the options that they were run with.")
    if options["job"] and (options["attempt"] or options["rank"] or options["follow"]):
        raise InputError("--job prints a whole job's output once. Leave out the other options.")
    runs = []
    for plan in plans:
        pieces = _read_logs(plan, options)
        if options.json:
            runs.append({"log": "".join(pieces)} | selection.describe(plan))
            continue
        if len(plans) > 1:
            print(f"==> {plan.run.label} <==")
        with contextlib.suppress(BrokenPipeError):
            for piece in pieces:
                print(piece, end="", flush=True)
    return Result("", {"runs": runs})


def stop(selection: Selection) -> Result:
    """Also takes the runs that a live launcher has not started yet off its list."""
    plans = selection.plans()
    if all(live_status(plan.folder).state != "running" for plan in plans):
        for run in (run for run in _other_runs(selection, plans) if run["state"] == "running"):
            _log.warning(
                "warning: %s was launched with other options, and goes on. Stop it with --only %s.",
                *(run["name"], run["id"]),
            )
    for plan in plans:
        if plan.folder.status().state not in FINAL_STATES:
            if waiter(plan.folder):
                _log.info("%s was waiting, and will not start.", plan.run.label)
            selection.store.request_stop(plan.id)
    deadline = time.monotonic() + _STOP_WAIT_SECONDS
    while running := [p for p in plans if not _has_stopped(p, time.monotonic() > deadline)]:
        if time.monotonic() > deadline + _ASK_SCHEDULER_SECONDS:
            _log.warning("%s has yet to stop.", ", ".join(plan.run.label for plan in running))
            break
        time.sleep(0.25 if selection.cluster.backend == "local" else 1)
    runs = [selection.describe(plan) for plan in plans]
    return Result(results_table(runs), {"runs": runs}, int(bool(running)))


def _has_stopped(plan: Plan, out_of_patience: bool) -> bool:
    """A job that is training gets time to save. Any other has nothing to lose."""
    submission = Submission.latest(plan.folder)
    try:
        if not submission or not (found := submission.poll()).is_live:
            return live_status(plan.folder).state != "running"
        own = submission.attempts()
        is_working = own and ("start_step" in own[-1] or own[-1]["outcome"] != "running")
        if out_of_patience or found.state == "queued" or not is_working:
            submission.cancel()
    except SchedulerError as error:
        if submission and submission.worker_has_left():
            return plan.folder.status().state != "running"
        raise PinfoldError(
            f"{error} {plan.run.label} will find the request to stop in the store."
        ) from error
    return False


def _read_logs(plan: Plan, options: Options) -> Iterator[str]:
    """The latest attempt's log, and with `--follow` those of the attempts that come after it."""
    submission, attempts = Submission.latest(plan.folder), _attempts(plan)
    asked, rank = options["attempt"], options["rank"] or 0
    if asked and asked > len(attempts):
        raise InputError(
            f"{plan.run.label} has had {len(attempts)} attempts, so there is no {asked}."
        )
    if options["job"]:
        if not (output := submission.output() if submission else ""):
            _log.info("No job of %s has printed anything outside its logs.", plan.run.label)
        yield output
        return
    number = asked or len(attempts)
    if submission and not asked and submission.document["action"] == "train":
        number = max(number, submission.document["attempts_before"] + 1)
    if 0 < number <= len(attempts) and rank >= (
        ranks := len(attempts[number - 1].get("hosts", "0"))
    ):
        raise InputError(f"The last rank of {plan.run.label}'s attempt {number} is {ranks - 1}.")
    yield from _read_from(plan, max(1, number), rank, bool(options["follow"]), onward=not asked)
    if submission and number > len(_attempts(plan)):
        _log.info("No worker has started in job %s. Its own output, if any:", submission.id)
        yield submission.output()


def _read_from(plan: Plan, attempt: int, rank: int, follow: bool, onward: bool) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offset = 0
    while True:
        has_worker = plan.folder.status().state == "running"
        is_live = follow and (has_worker or live_status(plan.folder).state == "running")
        is_last = attempt >= len(_attempts(plan))
        file = plan.folder.log(attempt, rank)
        content = file.read(offset) if file.exists() else b""
        offset += len(content)
        yield decoder.decode(content)
        if follow and onward and not is_last:
            attempt, offset = attempt + 1, 0
        elif is_live and is_last:
            time.sleep(_FOLLOW_SECONDS if has_worker else _ASK_SCHEDULER_SECONDS)
        else:
            return


def _attempts(plan: Plan) -> list[Document]:
    return list((plan.folder.read_record() or {}).get("attempts", []))

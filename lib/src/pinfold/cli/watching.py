"""The verbs that work on runs from the outside: `status`, `logs` and `stop`."""

import codecs
import contextlib
import logging
import time
from collections.abc import Iterator

from pinfold.cli.frame import Result
from pinfold.cli.selection import Selection, distinct
from pinfold.dispatch.plan import Plan
from pinfold.report.runs import describe_run, results_table
from pinfold.spec.errors import InputError
from pinfold.store.runs import FINAL_STATES

_STOP_WAIT_SECONDS = 120.0
_log = logging.getLogger(__name__)


def status(selection: Selection) -> Result:
    """The selected runs, then the experiment's others: under other settings, or an earlier pin."""
    runs = [selection.describe(plan) for plan in selection.plans()]
    others = []
    if not selection.options.only:
        for run_id in sorted(set(selection.store.run_ids()) - {run["id"] for run in runs}):
            folder = selection.store.run(run_id)
            found = folder.status()
            header = found.record or {"id": run_id, "name": run_id}
            if header.get("experiment", selection.project.name) == selection.project.name:
                others.append(describe_run(header, folder, found))
    text = results_table(runs)
    if others:
        others.sort(key=lambda run: run["name"])
        text += f"\n\nOther runs in this store:\n{results_table(others, rank=False)}"
    return Result(text, {"runs": runs, "other_runs": others})


def logs(selection: Selection) -> Result:
    options = selection.options
    plans = distinct(selection.plans())
    if not any(plan.folder.logs.names() for plan in plans):
        raise InputError("These runs have no logs yet. Give the options that they were run with.")
    runs = []
    for plan in plans:
        pieces = _read_log(plan, options["attempt"], bool(options["follow"]))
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
    for plan in plans:
        if plan.folder.status().state not in FINAL_STATES:
            selection.store.request_stop(plan.id)
    deadline = time.monotonic() + _STOP_WAIT_SECONDS
    while running := [p.run.label for p in plans if p.folder.status().state == "running"]:
        if time.monotonic() > deadline:
            _log.warning("%s will stop after its current step.", ", ".join(running))
            break
        time.sleep(0.25)
    runs = [selection.describe(plan) for plan in plans]
    return Result(results_table(runs), {"runs": runs})


def _read_log(plan: Plan, attempt: int | None, follow: bool) -> Iterator[str]:
    attempts = len((plan.folder.read_record() or {}).get("attempts", []))
    if attempt and attempt > attempts:
        raise InputError(f"{plan.run.label} has had {attempts} attempts, so there is no {attempt}.")
    file = plan.folder.log(attempt or attempts)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offset = 0
    while True:
        more_to_come = follow and plan.folder.status().state == "running"
        content = file.read(offset) if file.exists() else b""
        offset += len(content)
        yield decoder.decode(content)
        if not more_to_come:
            return
        time.sleep(0.5)

"""The verbs that start workers: `run` and `export`."""

import dataclasses
import logging
import os
import time
from collections.abc import Sequence
from typing import Any

from pinfold.cli.frame import INTERRUPTED, Result
from pinfold.cli.jobs import make_job
from pinfold.cli.planning import refuse_unworkable, warn_of_idle_methods
from pinfold.cli.selection import Selection, distinct, rank, summary
from pinfold.data.prepare import check_vocabulary, prepare
from pinfold.data.pretrained import check_shapes, check_weights
from pinfold.dispatch import background
from pinfold.dispatch.awaiting import find_awaited
from pinfold.dispatch.interrupts import Interrupts
from pinfold.dispatch.moved import explain_moved_ids
from pinfold.dispatch.plan import Plan
from pinfold.dispatch.submitting import live_status, waiter
from pinfold.dispatch.sweep import Sweep
from pinfold.report.data import describe_data
from pinfold.report.evaluations import finished_periods
from pinfold.report.ladders import left_out_text
from pinfold.report.progress import Progress
from pinfold.report.runs import exports_table, results_table
from pinfold.spec.data import has_revision
from pinfold.spec.errors import InputError
from pinfold.spec.job import Job
from pinfold.store.cache import cache_folder
from pinfold.store.damage import Fault, export_faults
from pinfold.store.documents import Document
from pinfold.store.metrics import curve_fault
from pinfold.store.runs import FINAL_STATES

_FIRST_START_SECONDS = 30.0
_log = logging.getLogger(__name__)


def run(selection: Selection) -> Result:
    options, store = selection.options, selection.store
    launched, interrupts = time.time(), Interrupts()
    plans = selection.plans()
    warn_of_idle_methods(selection, plans)
    # Before a remote store is asked, or a large corpus read. A finished run needs nothing.
    refuse_unworkable(
        selection, [p for p in plans if not store.location.local or _is_unfinished(selection, p)]
    )
    selection.check_store()
    after = [find_awaited(text, selection.cluster, store) for text in options["after"] or ()]
    if any(source.is_large for one in plans for source in one.run.data.sources.values()):
        if any(_is_unfinished(selection, one) for one in plans):
            store.check_writable()  # Before hours of reading.
        plans = _with_final_ids(selection, plans)
    pending = [one for one in distinct(plans) if _is_unfinished(selection, one)]
    explain_skipped(selection, plans, pending)
    for one in pending:
        _check_resumable(one, options["from_step"])
    for line in explain_moved_ids(store, pending, selection.project.name, options.scale):
        _log.info(line)
    for one in pending:
        check_shapes(one.run)
        check_weights(one.run)
        if not _is_read_here(selection, one):
            check_vocabulary(one.run)
    _prepare_data([one for one in pending if _is_read_here(selection, one)])
    if pending:
        store.check_writable()
    details = {"step": options["from_step"], "stop_at": options["stop_at"]}
    jobs = [make_job(selection, one, **details) for one in pending]
    for one in pending:
        store.clear_stop_request(one.id, made_before=launched)
        if one.parent:
            one.parent.protect(one.id)
    jobs += [
        make_job(selection, one, action="export", step=step)
        for one in distinct(plans)
        if one not in pending
        for step in _lacking_exports(one)
    ]
    return see_through(selection, plans, jobs, after, interrupts)


def see_through(
    selection: Selection,
    plans: Sequence[Plan],
    jobs: Sequence[Job],
    after: Sequence[Document],
    interrupts: Interrupts,
) -> Result:
    """Starts the jobs, and says where all the planned runs then stand."""
    options, store = selection.options, selection.store
    force = bool(options["force"])
    sweep = Sweep(store, selection.cluster, selection.lock, interrupts, Progress(), after, force)
    sweep.profile = options.cluster
    extra: Document = {}
    if options["detach"] and background.is_needed(sweep, jobs):
        extra["launcher"] = _leave_to_background(sweep, jobs)
    else:
        sweep.run(jobs, wait=not options["detach"])
    runs = [_outcome(selection, one, sweep) for one in plans]

    def succeeded(run: dict[str, Any]) -> bool:
        if options["detach"]:
            return bool(extra or run["state"] in ("running", "done"))
        paused = run["state"] == "stopped" and run["step"] >= (options["stop_at"] or run["steps"])
        return bool(run["state"] == "done" or paused)

    exit_code = INTERRUPTED if interrupts.asked else int(not all(map(succeeded, runs)))
    fitted = _predict_top_rung(plans, runs)
    closing = left_out_text(fitted) if fitted else summary(plans, runs)
    extra |= {"ranking": rank(plans, runs)} | ({"left_out": fitted} if fitted else {})
    return Result(results_table(runs, closing), {"runs": runs, **extra}, exit_code)


def export(selection: Selection) -> Result:
    options, interrupts = selection.options, Interrupts()
    plans = distinct(selection.plans())
    for one in plans:
        if not one.folder.checkpoints.steps():
            raise InputError(
                f"{one.run.label} has no checkpoint. Train it first, or give --only an id from "
                "`status`, which reaches a run of an earlier pin or of other options."
            )
        if one.run.model.is_custom:
            raise InputError(
                f"{one.run.label} is a custom model, which has no Hugging Face format. Its weights "
                f"are in {one.folder.checkpoints.folder}: docs/torch.md says how to read them."
            )
        if live_status(one.folder).state == "running":
            raise InputError(f"{one.run.label} is running. Stop it, or wait for it, to export it.")
        one.folder.checkpoints.choose(options["step"])
    if selection.cluster.backend != "local":
        refuse_unworkable(selection, plans)
    details = {"step": options["step"], "transformers_check": bool(options["verify"])}
    sweep = Sweep(selection.store, selection.cluster, selection.lock, interrupts, Progress())
    sweep.profile = options.cluster
    sweep.run([make_job(selection, one, action="export", **details) for one in plans])
    runs = [selection.describe(one) for one in plans]
    for described in runs:
        if failure := sweep.failures.get(described["id"]):
            described["message"] = failure
            _log.error("error: %s: %s", described["name"], failure)
    exit_code = INTERRUPTED if interrupts.asked else int(bool(sweep.failures))
    return Result(exports_table(runs), {"runs": runs}, exit_code)


def _predict_top_rung(plans: Sequence[Plan], runs: Sequence[Document]) -> Document | None:
    """If these runs are one whole ladder."""
    ladders = {one.run.get("rung.ladder") for one in plans}
    if len(ladders) > 1 or None in ladders or any(run["state"] != "done" for run in runs):
        return None
    from pinfold.report.scaling.law import Point, leave_out_largest

    rows = finished_periods(one.folder for one in distinct(plans))
    points = [Point(row["params"], row["tokens"], row["loss"]) for row in rows if row["loss"]]
    return leave_out_largest(points) if len({point.params for point in points}) > 1 else None


def _with_final_ids(selection: Selection, plans: Sequence[Plan]) -> list[Plan]:
    if any(one.provisional for one in plans):
        _log.info("Hashing the corpus, once. One that `pinfold stage` wrote needs no reading.")
    # On a cluster, the worker checks a declared digest as it reads.
    final = selection.plans("read" if selection.cluster.is_this_machine else "trust")
    large = {
        source.path: one.inputs[split]
        for one in final
        for split, source in one.run.data.sources.items()
        if source.is_large
    }
    for path, sha256 in large.items():
        if selection.store.source_digest(path) != sha256:
            selection.store.note_source(path, sha256)
    return final


def _is_unfinished(selection: Selection, plan: Plan) -> bool:
    rewinding = selection.options["from_step"] is not None
    return rewinding or plan.provisional or plan.folder.status().state not in FINAL_STATES


def _lacking_exports(plan: Plan) -> list[int]:
    """Those that are damaged, or were deleted or broken off, and can be made again."""
    record = plan.folder.status().record
    if not (record and record["state"] == "done" and plan.run.is_exported):
        return []
    last, kept = plan.run.train.total_steps, plan.folder.checkpoints.steps()
    steps = [] if "hf" in record["exports"] else [last]
    for name, export in record["exports"].items():
        is_wanted = name == "hf" or (plan.folder.location / name).exists()
        if is_wanted and (faults := export_faults(plan.folder, record, name)):
            can_mend = name == "hf" or export["step"] in kept
            fix = "It is made again." if can_mend else "Its checkpoint is gone: delete it."
            _log.warning("warning: %s %s", faults[0], fix)
            steps += [export["step"]] * can_mend
    return steps


def explain_skipped(selection: Selection, plans: Sequence[Plan], pending: Sequence[Plan]) -> None:
    skipped = [one.run.label for one in plans if one.id not in {other.id for other in pending}]
    if skipped:
        _log.info("Already finished: %s.", ", ".join(skipped))
        unused = [
            p for p in selection.options.overrides if p.startswith(("execution", "checkpoints"))
        ]
        if unused:
            _log.warning(
                "warning: %s is not part of a run's id, so it starts no new run. Add --suffix NAME "
                "to train a copy with it.",
                ", ".join(unused),
            )


def _check_resumable(plan: Plan, from_step: int | None) -> None:
    plan.folder.read_record()  # Raises if it is damaged, or from a newer harness.
    shelf = plan.folder.checkpoints
    if from_step is not None:
        shelf.choose(from_step)
        if live_status(plan.folder).state == "running":
            raise InputError(f"{plan.run.label} is running. Stop it before you use --from-step.")
    resumes = max(shelf.steps(), default=0) if from_step is None else from_step
    status = plan.folder.status()
    mark = shelf.curve_mark(resumes) if resumes and status.state != "running" else None
    if why := mark and curve_fault(plan.folder.metrics, mark):
        _log.warning("warning: %s", Fault(str(plan.folder.metrics), why))
    if status.state != "running" and status.step > resumes:
        _log.info(
            "%s had reached step %d, and goes on from its checkpoint of step %d.",
            *(plan.run.label, status.step, resumes),
        )
    for setting in filter(plan.run.get, ("execution.profiler.start", "execution.capture_step")):
        if plan.run.get(setting) <= resumes:
            raise InputError(f"{plan.run.label} resumes after step {resumes}. Raise {setting}.")


def _is_read_here(selection: Selection, plan: Plan) -> bool:
    """A remote corpus is not downloaded to a machine that only launches, if its size is known or
    a token budget makes it irrelevant. Raw data is only opened."""
    data = plan.run.data
    is_budgeted = plan.run.train.tokens and has_revision(data.train.path)
    is_declared = any(source.is_large and not source.raw for source in data.sources.values())
    return selection.cluster.is_this_machine or not (is_budgeted or is_declared)


def _prepare_data(plans: Sequence[Plan]) -> None:
    """Tokenize and check every run's data, before the first of them trains."""
    lines: dict[str, None] = {}
    for one in plans:
        data = prepare(one.run, one.inputs)
        if not data.has_evaluation:
            _log.warning("warning: %s has no data.validation to evaluate on.", one.run.label)
        lines |= dict.fromkeys(describe_data(one.run, data))
    for line in lines:
        _log.info("%s", line)


def _leave_to_background(sweep: Sweep, jobs: Sequence[Job]) -> Document:
    log = cache_folder("launchers") / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    process = background.start(sweep, jobs, log)
    _log.info("Process %d goes on with the sweep. Its log is %s.", process.pid, log)
    # So that a `status` straight after this finds the runs waiting, or the first one going.
    deadline = time.monotonic() + _FIRST_START_SECONDS
    folders = [sweep.store.run(job.id) for job in jobs]
    while process.poll() is None and time.monotonic() < deadline:
        if sweep.after and waiter(folders[-1]):
            break
        if any(live_status(folder).state == "running" for folder in folders):
            break
        time.sleep(0.25)
    return {"pid": process.pid, "log": str(log)}


def _outcome(selection: Selection, plan: Plan, sweep: Sweep) -> Document:
    status = live_status(plan.folder)
    if failure := sweep.failures.get(plan.id):
        more = f" (`launch.py logs --only {plan.id}` has more.)" * bool(plan.folder.logs.names())
        message = failure + more
        status = dataclasses.replace(status, state="failed", message=message)
    return selection.describe(plan, status)

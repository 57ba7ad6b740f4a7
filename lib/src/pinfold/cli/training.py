"""The verbs that start workers, `run` and `export`, and `plan`, which says what `run` would do."""

import dataclasses
import json
import logging
import time
from collections.abc import Sequence
from typing import Any

from pinfold.cli.frame import INTERRUPTED, Result
from pinfold.cli.selection import Selection, distinct
from pinfold.data.prepare import describe, prepare
from pinfold.dispatch.interrupts import Interrupts
from pinfold.dispatch.moved import explain_moved_ids
from pinfold.dispatch.plan import Plan, record_header
from pinfold.dispatch.sweep import Sweep
from pinfold.pins.closure import store_closure
from pinfold.preflight import checks
from pinfold.preflight.hardware import local_hardware
from pinfold.preflight.memory import memory_gib
from pinfold.report.progress import Progress
from pinfold.report.runs import exports_table, plan_table, results_table
from pinfold.spec.errors import InputError
from pinfold.spec.job import Job
from pinfold.spec.secrets import refuse_secrets, secret_values
from pinfold.store.runs import FINAL_STATES, Status

_log = logging.getLogger(__name__)


def plan(selection: Selection) -> Result:
    hardware = local_hardware()
    runs = []
    for one in selection.plans():
        problems = [checks.memory_problem(one.run, hardware)]
        problems += checks.placement_problems(one.run, hardware)
        # A remote store may need credentials, which planning must not.
        status = one.folder.status() if one.folder.location.local else Status("planned")
        runs.append(
            selection.describe(one, status)
            | {
                "memory_gib": round(memory_gib(one.run, hardware.devices or 1), 4),
                "fits": checks.fits(one.run, hardware),
                "problems": list(filter(None, problems)),
                "provisional": one.provisional,
                "spec": one.run.to_dict(),
                "inputs": one.inputs,
            }
        )
    return Result(plan_table(runs), {"runs": runs})


def run(selection: Selection) -> Result:
    options, interrupts = selection.options, Interrupts()
    launched = time.time()
    plans = selection.plans()
    if any(source.tokens for one in plans for source in one.run.data.sources.values()):
        # Reading a corpus that declares its size may take hours: refuse what cannot work first.
        _preflight(selection, [one for one in plans if _is_unfinished(selection, one)])
        plans = selection.plans(read_all=True)
    pending = [one for one in distinct(plans) if _is_unfinished(selection, one)]
    _explain_skipped(selection, plans, pending)
    _preflight(selection, pending)
    for one in pending:
        one.folder.read_record()  # Raises if it is damaged, or from a newer harness.
        if options["from_step"] is not None:
            one.folder.checkpoints.choose(options["from_step"])
    for line in explain_moved_ids(selection.store, pending, selection.project.name, options.scale):
        _log.info(line)
    _prepare_data(pending)
    if pending:
        selection.store.check_writable()
    jobs = [
        _job(selection, p, step=options["from_step"], stop_at=options["stop_at"]) for p in pending
    ]
    for job in jobs:
        selection.store.clear_stop_request(job.id, made_before=launched)
    for one in pending:
        if one.parent:
            one.parent.protect(one.id)
    # An export that was deleted, or broken off while it was replaced, is made again.
    finished = [one for one in distinct(plans) if one not in pending]
    jobs += [
        _job(selection, one, action="export") for one in finished if _lacks_export(selection, one)
    ]
    runs = _see_through(selection, plans, jobs, interrupts)

    def succeeded(run: dict[str, Any]) -> bool:
        paused = run["state"] == "stopped" and run["step"] >= (options["stop_at"] or run["steps"])
        return bool(run["state"] == "done" or paused)

    exit_code = INTERRUPTED if interrupts.asked else int(not all(map(succeeded, runs)))
    return Result(results_table(runs), {"runs": runs}, exit_code)


def export(selection: Selection) -> Result:
    options, interrupts = selection.options, Interrupts()
    plans = distinct(selection.plans())
    for one in plans:
        if one.folder.status().state == "running":
            raise InputError(f"{one.run.label} is running. Stop it, or wait for it, to export it.")
        one.folder.checkpoints.choose(options["step"])
    details = {"step": options["step"], "transformers_check": bool(options["verify"])}
    jobs = [_job(selection, one, action="export", **details) for one in plans]
    sweep = Sweep(selection.store, interrupts, Progress(selection.store))
    sweep.run(jobs)
    runs = [selection.describe(one) for one in plans]
    for described in runs:
        if failure := sweep.failures.get(described["id"]):
            described["message"] = failure
            _log.error("error: %s: %s", described["name"], failure)
    exit_code = INTERRUPTED if interrupts.asked else int(bool(sweep.failures))
    return Result(exports_table(runs), {"runs": runs}, exit_code)


def _is_unfinished(selection: Selection, plan: Plan) -> bool:
    rewinding = selection.options["from_step"] is not None
    return rewinding or plan.provisional or plan.folder.status().state not in FINAL_STATES


def _lacks_export(selection: Selection, plan: Plan) -> bool:
    described = selection.describe(plan)
    return described["state"] == "done" and "hf" not in described["exports"]


def _explain_skipped(selection: Selection, plans: Sequence[Plan], pending: Sequence[Plan]) -> None:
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


def _preflight(selection: Selection, plans: Sequence[Plan]) -> None:
    hardware = local_hardware()
    for one in plans:
        problems = [*checks.placement_problems(one.run, hardware)]
        problems += checks.credential_problems(one.run, selection.cluster.secrets)
        from_step, window = selection.options["from_step"], one.run.execution.profiler
        if window:
            resumes = (
                max(one.folder.checkpoints.steps(), default=0) if from_step is None else from_step
            )
            if window.start <= resumes:
                problems.append(f"It resumes after step {resumes}. Raise execution.profiler.start.")
        if not selection.options["force"] and (problem := checks.memory_problem(one.run, hardware)):
            problems.append(f"{problem} Pass --force to try all the same.")
        if problems:
            raise InputError(f"{one.run.label} cannot run here. " + "\n".join(problems))


def _prepare_data(plans: Sequence[Plan]) -> None:
    """Tokenize and check every run's data, before the first of them trains."""
    summaries = {}
    for one in plans:
        if not one.run.data.validation:
            _log.warning("warning: %s has no data.validation to evaluate on.", one.run.label)
        for split, packing in prepare(one.run, one.inputs).items():
            seen = one.run.train.total_steps * one.run.train.batch_size / packing.rows
            summaries[split, packing.folder, seen if split == "train" else 0] = describe(packing)
    for (split, _, passes), data in summaries.items():
        notes = {
            "blank rows left out": data["blank_rows"],
            "documents longer than a row, split": data["split_documents"],
            "unknown tokens": data["unknown_tokens"],
        }
        _log.info(
            f"data.{split}: {data['documents']:,} documents, {data['tokens']:,} tokens in "
            f"{data['rows']:,} rows, {data['padding']:.1%} padding"
            + "".join(f"; {count:,} {what}" for what, count in notes.items() if count)
            + (f"; the run makes {passes:.3g} passes over them" if passes else "")
        )


def _job(selection: Selection, plan: Plan, **details: Any) -> Job:
    header = record_header(plan, selection.project) | {"scale": selection.options.scale}
    details["secrets"] = selection.cluster.secrets
    if details.get("action") != "export":
        secrets = secret_values(selection.cluster.secrets)
        refuse_secrets(json.dumps(header).encode(), f"A setting of {plan.run.label}", secrets)
        header["closure"] = store_closure(selection.store, selection.project, plan.run, secrets)
    store, cluster = str(selection.store.location), selection.cluster.name
    return Job(id=plan.id, run=plan.run, header=header, store=store, cluster=cluster, **details)


def _see_through(
    selection: Selection, plans: Sequence[Plan], jobs: Sequence[Job], interrupts: Interrupts
) -> list[dict[str, Any]]:
    sweep = Sweep(selection.store, interrupts, Progress(selection.store))
    sweep.run(jobs)
    runs = []
    for one in plans:
        status = one.folder.status()
        if failure := sweep.failures.get(one.id):
            message = f"{failure} (`launch.py logs --only {one.id}` has more.)"
            status = dataclasses.replace(status, state="failed", message=message)
        runs.append(selection.describe(one, status))
    return runs

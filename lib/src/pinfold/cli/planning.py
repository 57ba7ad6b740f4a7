"""`plan`, which says what `run` would do, and the refusals that `run` takes from it."""

import dataclasses
import functools
import hashlib
import json
import logging
import os
from collections.abc import Sequence

from pinfold.cli.frame import Result
from pinfold.cli.jobs import make_job
from pinfold.cli.selection import Selection
from pinfold.data.prepare import check_tokenizer, vocabulary_problem
from pinfold.data.pretrained import check_weights
from pinfold.data.tokenizer import Tokenizer
from pinfold.dispatch.backends import backend_for
from pinfold.dispatch.bundle import JOB
from pinfold.dispatch.plan import Plan
from pinfold.dispatch.profiles import uses_s3
from pinfold.dispatch.submitting import next_bundle
from pinfold.pins.modules import idle_methods, modules_of
from pinfold.preflight import checks
from pinfold.preflight.attention import attention_kernel
from pinfold.preflight.exact import compiled_memory
from pinfold.preflight.fitting import ASSUMED_MFU, Fit, fit, layout_problem, memory_problem
from pinfold.preflight.hardware import hardware_of
from pinfold.report.ladders import describe_rung, ladder_plan
from pinfold.report.plots import check_plot_file, plot_schedules
from pinfold.report.runs import plan_table
from pinfold.spec.data import has_revision, why_missing
from pinfold.spec.errors import InputError, warn_once
from pinfold.spec.job import Job
from pinfold.spec.task import HOOKS
from pinfold.store.credentials import credentials_problem
from pinfold.store.documents import Document
from pinfold.store.runs import Status

_log = logging.getLogger(__name__)


def plan(selection: Selection) -> Result:
    options = selection.options
    runs: list[Document] = []
    compiled: dict[str, Document] = {}
    check_plot_file(options["plot"])
    plans = selection.plans()
    warn_of_idle_methods(selection, plans)
    _check_inputs(plans)
    if options["exact"] and any(one.run.torch for one in plans):
        raise InputError("--exact asks XLA, which torch does not use. `benchmark` measures memory.")
    for one in plans:
        cluster = selection.cluster_for(one.run)
        hardware = hardware_of(cluster, one.run)
        mfu = cluster.mfu or ASSUMED_MFU[hardware.platform]
        found = fit(one.run, hardware)
        packages = checks.packages_on(cluster, hardware.platform, selection.lock)
        doubts, hours = doubts_about(selection, found), found.hours(mfu, one.tokens)
        # A remote store may need credentials, which planning must not.
        status = one.folder.status() if one.folder.location.local else Status("planned")
        described = selection.describe(one, status) | {
            "memory_gib": round(found.memory_gib, 4),
            "memory": {part: round(size, 4) for part, size in found.memory.items()},
            "fits": not (doubts or found.layout_problem),
            "microbatch": found.microbatch,
            "attention": None
            if one.run.torch
            else attention_kernel(one.run, hardware.platform, packages),
            "nodes": cluster.node_count,
            "hardware": dataclasses.asdict(hardware),
            "mfu": mfu,
            "hours": hours,
            "gpu_hours": hours and hours * (hardware.devices or 0) * (hardware.platform != "cpu"),
            "problems": obstacles(selection, found),
            "provisional": one.provisional,
            "spec": one.run.to_dict(),
            "inputs": one.inputs,
        }
        if one.run.rung:
            wanted = None if cluster.device else one.run.execution.devices
            described |= describe_rung(one.run, wanted or hardware.devices or 1, found.microbatch)
        if options["exact"] and not found.layout_problem:
            # The rate is not compiled into the step, so a sweep over it needs one answer.
            step = str(found.run.override({"name": "step", "optimizer.lr": 1.0}))
            if step not in compiled:
                _log.info("Compiling the step of %s", one.run.label)
                compiled[step] = compiled_memory(found, cluster.is_this_machine)
            described["exact"] = compiled[step]
        if options["show"]:
            described["submission"] = describe_submission(
                selection, one, make_job(selection, one, dry=True)
            )
        runs.append(described)
    shown = [show_submission(run["name"], run["submission"]) for run in runs if "submission" in run]
    if rungs := [run for run in runs if run["rung"]]:
        shown.append(ladder_plan([one.run for one in plans if one.run.rung], rungs))
    if options["plot"]:
        plot_schedules(options["plot"], [one.run for one in plans])
    return Result("\n\n".join([*shown, plan_table(runs)]), {"runs": runs})


def warn_of_idle_methods(selection: Selection, plans: Sequence[Plan]) -> None:
    for torch in {one.run.torch.task: one.run.torch for one in plans if one.run.torch}.values():
        task = type(torch.load())
        if idle := idle_methods(task, modules_of(torch.module, selection.project.folder).values()):
            _log.warning(
                "warning: nothing calls %s. The harness calls only these methods of a task: %s.",
                ", ".join(f"{task.__name__}.{name}" for name in idle),
                ", ".join(HOOKS),
            )


def _check_inputs(plans: Sequence[Plan]) -> None:
    """Tokenizers and models that `run` would refuse, unless they would have to be downloaded."""
    load, seen = functools.cache(Tokenizer.load), set()
    for run in (one.run for one in plans):
        path = run.data.tokenizer
        if path and not (has_revision(path) or why_missing(path)):
            check_tokenizer(run, load(path))
            # Only a warning: a plan may size a model for a tokenizer that is yet to come.
            if problem := vocabulary_problem(run, load(path)):
                warn_once(f"`run` would refuse: {problem}")
        if (weights := (run.model.weights, run.get("dpo.reference"))) not in seen:
            seen.add(weights)
            check_weights(run)


def refuse_unworkable(selection: Selection, plans: Sequence[Plan]) -> None:
    """With every reason that needs no server, at once."""
    for one in plans:
        found = fit(one.run, hardware_of(selection.cluster_for(one.run), one.run))
        refuse(selection, one, doubts_about(selection, found), faults_of(selection, found))


def refuse(selection: Selection, plan: Plan, doubts: list[str], faults: list[str]) -> None:
    """Raises if there is any of these, or if the launch lacks a credential or a tool."""
    problems = faults + _missing_here(selection, plan)
    if doubts and not selection.options["force"]:
        problems = [*doubts[:-1], f"{doubts[-1]} Pass --force to try all the same.", *problems]
    if problems:
        cluster = selection.cluster
        where = "here" if cluster.backend == "local" else f"on {cluster.name}"
        raise InputError(f"{plan.run.label} cannot run {where}. " + "\n".join(problems))


def obstacles(selection: Selection, found: Fit) -> list[str]:
    """Why `run` would refuse, short of what only a launch needs."""
    return doubts_about(selection, found) + faults_of(selection, found)


def doubts_about(selection: Selection, found: Fit) -> list[str]:
    """What rests on an estimate or on the profile's word, and so can be overruled."""
    cluster = selection.cluster_for(found.run)
    return [*filter(None, [memory_problem(found, cluster)]), *checks.capacity_problems(cluster)]


def faults_of(selection: Selection, found: Fit) -> list[str]:
    cluster = selection.cluster_for(found.run)
    return [
        *checks.missing_inputs(found.run),
        *filter(None, [layout_problem(found, cluster)]),
        *checks.software_problems(found.run, cluster, found.hardware, selection.lock),
        *checks.storage_problems(found.run, cluster, selection.store),
    ]


def _missing_here(selection: Selection, plan: Plan) -> list[str]:
    """Credentials and tools, which matter only at launch."""
    cluster = selection.cluster
    problems = [*checks.tracker_problems(plan.run, cluster)]
    has_keys = os.environ.get("AWS_ACCESS_KEY_ID") or (cluster.modal and cluster.modal.secrets)
    stores = [str(selection.store.location), cluster.packages or ""]
    if unset := [name for name in cluster.secrets if not os.environ.get(name)]:
        problems.append(
            f"The cluster profile names secrets that are not set: export {', '.join(unset)}."
        )
    elif lacking := [*filter(None, map(credentials_problem, stores))]:
        problems.append(lacking[0])
    elif uses_s3(plan.run, selection.store) and not (cluster.sees_local_files or has_keys):
        _log.warning("warning: AWS_ACCESS_KEY_ID is unset, so nodes need S3 access of their own.")
    if cluster.backend != "local":
        problems += backend_for(cluster).problems()
    return problems


def describe_submission(selection: Selection, plan: Plan, job: Job) -> Document:
    cluster = selection.cluster_for(plan.run)
    if cluster.backend == "local":
        return {"backend": "local", "files": {JOB: json.dumps(job.to_dict(), indent=1)}}
    earlier = plan.folder.submissions.count() if plan.folder.location.local else 0
    bundle = next_bundle(job, cluster, selection.lock, earlier, dry=True)
    request = backend_for(cluster).request(bundle)
    texts = {
        name: content.decode()
        if name.endswith((".sh", ".json"))
        else f"{len(content):,} bytes, SHA-256 {hashlib.sha256(content).hexdigest()}"
        for name, content in bundle.files.items()
    }
    return {"backend": cluster.backend, **request, "files": request.get("files", {}) | texts}


def show_submission(name: str, submission: Document) -> str:
    settings = {key: value for key, value in submission.items() if key != "files"}
    parts = {"request": json.dumps(settings, indent=1), **submission["files"]}
    return "\n\n".join(f"==> {name}: {title} <==\n{text.rstrip()}" for title, text in parts.items())

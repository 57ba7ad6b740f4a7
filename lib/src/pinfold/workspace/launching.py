"""The verbs that start workers: `run`, `prepare` and `export`."""

import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from pinfold.analysis.evaluations import finished_periods
from pinfold.analysis.ladders import left_out_text
from pinfold.analysis.runs import exports_table
from pinfold.analysis.scaling.predictions import LeftOutSize
from pinfold.analysis.summary import NodeSummary
from pinfold.backends.submitting import live_status
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.refusals import refuse_unworkable
from pinfold.graph.scheduling.executor import Launch, launch, see_through
from pinfold.graph.scheduling.interrupts import Interrupts
from pinfold.graph.scheduling.starting import distinct
from pinfold.nodes.train.plan.jobs import run_job
from pinfold.nodes.train.plan.plans import RunPlan, runs_among
from pinfold.spec.errors import InputError
from pinfold.workspace.experiment import Experiment
from pinfold.workspace.recording import Recorder
from pinfold.workspace.result import unless_interrupted
from pinfold.workspace.results import Results, results_of, summarized, with_scores
from pinfold.workspace.selection import Picked, PickedNodes, Wanted

_log = logging.getLogger(__name__)


def run(
    workspace: Experiment,
    nodes: Wanted,
    *,
    wait: bool = True,
    reuse: bool = False,
    force: bool = False,
    after: Sequence[str] = (),
    stop_at: int | None = None,
    from_step: int | None = None,
    note: str | None = None,
) -> Results:
    """Make the nodes that are not finished. A node's failure is in the results, and is not raised.

    Without `wait`, the work goes on in the background. `note` says why, for `history`.
    """
    with workspace.picking(nodes, "run", force) as picked:
        options = launch_options(picked, reuse=reuse, stop_at=stop_at, from_step=from_step)
        recorder = Recorder(picked.context, picked.selection, "run", note)
        return run_picked(workspace, picked, options, after, wait, recorder)


def prepare(
    workspace: Experiment,
    nodes: Wanted,
    *,
    wait: bool = True,
    force: bool = False,
    note: str | None = None,
) -> Results:
    """Build what the runs need, tokens included, and train nothing."""
    with workspace.picking(nodes, "prepare", force) as picked:
        options = launch_options(picked, trains=False)
        recorder = Recorder(picked.context, picked.selection, "prepare", note)
        ended = launch(picked.context, picked.graph(), options, (), not wait, recorder.try_to_start)
        workspace.launched |= ended.plans
        results = results_of(picked.context, ended.plans, ended.failures)
    # An artifact that waits for a run is no failure, since `prepare` trains nothing.
    is_lacking = any(a["state"] != "done" and not a["waits_for"] for a in results.artifacts)
    succeeded = not (ended.failures or (is_lacking and wait))
    results = dataclasses.replace(results, launcher=ended.launcher, succeeded=succeeded)
    recorder.end(results, ended.is_interrupted, wait)
    return unless_interrupted(results, ended.is_interrupted)


def export(
    workspace: Experiment, nodes: Wanted, *, step: int | None = None, verify: bool = False
) -> Results:
    """Export a kept checkpoint of each run in Hugging Face format. The default is the latest.

    `verify` also loads each export with torch, in transformers 4 and 5.
    """
    with workspace.picking(nodes, "export") as picked:
        context, plans, interrupts = picked.context, distinct(picked.plans()), Interrupts()
        for plan in plans:
            _check_exportable(plan, step)
        if context.cluster.has_queue:
            refuse_unworkable(context, plans)
        jobs = [
            run_job(context, plan, action="export", step=step, transformers_check=verify)
            for plan in plans
        ]
        ended = see_through(context, jobs, (), interrupts)
        runs = list(map(picked.describe, plans))
    for summary in runs:
        if failure := ended.failures.get(summary["id"]):
            summary["message"] = failure
            _log.error("error: %s: %s", summary["name"], failure)
    results = Results(nodes=runs, text=exports_table(runs), succeeded=not ended.failures)
    return unless_interrupted(results, ended.is_interrupted)


def launch_options(picked: Picked, **fields: Any) -> LaunchOptions:
    overrides = picked.selection.overrides
    placed = tuple(path for path in overrides if path.startswith(("execution", "checkpoints")))
    return LaunchOptions(launched=time.time(), placed=placed, **fields)


def run_picked(
    workspace: Experiment,
    picked: PickedNodes,
    options: LaunchOptions,
    after: Sequence[str] = (),
    wait: bool = True,
    recorder: Recorder | None = None,
) -> Results:
    graph, names = picked.picked()
    options = dataclasses.replace(options, rewound=tuple(names))
    on_start = recorder.try_to_start if recorder else None
    ended = launch(picked.context, graph, options, after, not wait, on_start)
    workspace.launched |= ended.plans
    results = results_of(picked.context, ended.plans, ended.failures)
    return launch_results(ended, results, options.stop_at, wait, recorder)


def launch_results(
    ended: Launch,
    results: Results,
    stop_at: int | None,
    wait: bool,
    recorder: Recorder | None = None,
) -> Results:
    """Add the scores to a launch's results, and whether it did what was asked."""

    def is_as_asked(node: NodeSummary) -> bool:
        if not wait:
            return bool(ended.launcher or node["state"] in ("running", "done"))
        is_stopped = node["state"] == "stopped" and node["kind"] == "run"
        if is_stopped and node["step"] >= (stop_at or node["steps"] or math.inf):
            return True
        return bool(stop_at and node["waits_for"])

    succeeded = all(map(is_as_asked, results.unfinished))
    if fitted := _predict_top_rung(ended, results):
        results = summarized(list(ended.plans.values()), results.nodes, left_out_text(fitted))
    results = dataclasses.replace(
        with_scores(results, ended.plans.values()),
        launcher=ended.launcher,
        left_out=fitted or None,
        succeeded=succeeded,
    )
    if recorder:
        recorder.end(results, ended.is_interrupted, wait)
    return unless_interrupted(results, ended.is_interrupted)


def _check_exportable(plan: RunPlan, step: int | None) -> None:
    label, checkpoints = plan.run.label, plan.folder.checkpoints
    if plan.run.model.is_custom:
        raise InputError(
            f"{label} is a custom model, which has no Hugging Face format. Its weights are in "
            f"{checkpoints.folder}: docs/torch.md says how to read them."
        )
    if not checkpoints.steps():
        raise InputError(
            f"{label} has no checkpoint. Train it first, or give --only an id from `status`, which "
            "reaches a run of an earlier pin or of other options."
        )
    if live_status(plan.folder).state == "running":
        raise InputError(f"{label} is running. Stop it, or wait for it, to export it.")
    checkpoints.choose(step)


def _predict_top_rung(ended: Launch, results: Results) -> LeftOutSize | None:
    """Predict the largest rung from the others, if these runs are one finished ladder."""
    plans = runs_among(ended.plans.values())
    ladders = {plan.run.get("rung.ladder") for plan in plans}
    if len(ladders) != 1 or None in ladders or any(r["state"] != "done" for r in results.runs):
        return None
    from pinfold.analysis.scaling.law import Point, leave_out_largest

    rows = finished_periods(plan.folder for plan in distinct(plans))
    points = [Point(row["params"], row["tokens"], row["loss"]) for row in rows if row["loss"]]
    return leave_out_largest(points) if len({point.params for point in points}) > 1 else None

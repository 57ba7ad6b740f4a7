"""The verbs that start workers: `run`, `prepare` and `export`."""

import dataclasses
import logging
import time

from pinfold.analysis.evaluations import finished_periods
from pinfold.analysis.ladders import left_out_text
from pinfold.analysis.runs import exports_table
from pinfold.backends.submitting import live_status
from pinfold.cli.command import INTERRUPTED, Result
from pinfold.cli.options import Options
from pinfold.cli.selection import Selection
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.refusals import refuse_unworkable
from pinfold.graph.scheduling.executor import Launch, launch, see_through
from pinfold.graph.scheduling.interrupts import Interrupts
from pinfold.graph.scheduling.starting import distinct
from pinfold.nodes.train.plan.jobs import run_job
from pinfold.nodes.train.plan.plans import runs_among
from pinfold.spec.errors import InputError
from pinfold.store.documents import Document
from pinfold.workspace.results import Results, results_of, summarized, with_scores

_log = logging.getLogger(__name__)


def run(selection: Selection) -> Result:
    options, site = selection.options, selection.site
    after, detach = options["after"] or (), bool(options["detach"])
    graph, picked = selection.picked()
    orders = dataclasses.replace(orders_of(options), rewound=tuple(picked))
    ended = launch(site, graph, orders, after, detach)
    return launch_result(ended, results_of(site, ended.plans, ended.failures), options)


def prepare(selection: Selection) -> Result:
    options, site = selection.options, selection.site
    ended = launch(site, selection.graph(), orders_of(options), (), bool(options["detach"]))
    results = results_of(site, ended.plans, ended.failures)
    # What waits for a run is not for this verb to make.
    lacking = [one for one in results.artifacts if one["state"] != "done" and not one["waits_for"]]
    has_failed = ended.failures or (lacking and not options["detach"])
    extra = {"launcher": ended.launcher} if ended.launcher else {}
    exit_code = INTERRUPTED if ended.is_interrupted else int(bool(has_failed))
    return Result(results.text, results.to_dict() | extra, exit_code)


def orders_of(options: Options) -> LaunchOptions:
    return LaunchOptions(
        launched=time.time(),
        trains=options.verb != "prepare",
        reuse=bool(options["reuse"]),
        stop_at=options["stop_at"],
        from_step=options["from_step"],
        placed=tuple(p for p in options.overrides if p.startswith(("execution", "checkpoints"))),
    )


def launch_result(ended: Launch, results: Results, options: Options) -> Result:
    def is_as_asked(node: Document) -> bool:
        if options["detach"]:
            return bool(ended.launcher or node["state"] in ("running", "done"))
        is_stopped = node["state"] == "stopped" and node["kind"] == "run"
        if is_stopped and node["step"] >= (options["stop_at"] or node["steps"]):
            return True
        return bool(options["stop_at"] and node["waits_for"])

    succeeded = all(map(is_as_asked, results.unfinished))
    extra: Document = {"launcher": ended.launcher} if ended.launcher else {}
    if fitted := _predict_top_rung(ended, results):
        results = summarized(list(ended.plans.values()), results.nodes, left_out_text(fitted))
        extra["left_out"] = fitted
    results = with_scores(results, ended.plans.values())
    exit_code = INTERRUPTED if ended.is_interrupted else int(not succeeded)
    return Result(results.text, results.to_dict() | extra, exit_code)


def export(selection: Selection) -> Result:
    options, site, interrupts = selection.options, selection.site, Interrupts()
    plans = distinct(selection.plans())
    for one in plans:
        if one.run.model.is_custom:
            raise InputError(
                f"{one.run.label} is a custom model, which has no Hugging Face format. Its weights "
                f"are in {one.folder.checkpoints.folder}: docs/torch.md says how to read them."
            )
        if not one.folder.checkpoints.steps():
            raise InputError(
                f"{one.run.label} has no checkpoint. Train it first, or give --only an id from "
                "`status`, which reaches a run of an earlier pin or of other options."
            )
        if live_status(one.folder).state == "running":
            raise InputError(f"{one.run.label} is running. Stop it, or wait for it, to export it.")
        one.folder.checkpoints.choose(options["step"])
    if site.cluster.has_queue:
        refuse_unworkable(site, plans)
    details = {"step": options["step"], "transformers_check": bool(options["verify"])}
    jobs = [run_job(site, one, action="export", **details) for one in plans]
    ended = see_through(site, jobs, (), interrupts)
    runs = [selection.describe(one) for one in plans]
    for described in runs:
        if failure := ended.failures.get(described["id"]):
            described["message"] = failure
            _log.error("error: %s: %s", described["name"], failure)
    exit_code = INTERRUPTED if ended.is_interrupted else int(bool(ended.failures))
    return Result(exports_table(runs), {"runs": runs}, exit_code)


def _predict_top_rung(ended: Launch, results: Results) -> Document | None:
    """If these runs are one whole ladder."""
    plans = runs_among(ended.plans.values())
    ladders = {one.run.get("rung.ladder") for one in plans}
    if len(ladders) != 1 or None in ladders or any(r["state"] != "done" for r in results.runs):
        return None
    from pinfold.analysis.scaling.law import Point, leave_out_largest

    rows = finished_periods(one.folder for one in distinct(plans))
    points = [Point(row["params"], row["tokens"], row["loss"]) for row in rows if row["loss"]]
    return leave_out_largest(points) if len({point.params for point in points}) > 1 else None

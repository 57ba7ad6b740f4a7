"""The verbs that work on nodes from the outside: `status`, `logs` and `stop`."""

import contextlib
import re
import time
from collections.abc import Iterator, Mapping

from pinfold.analysis.artifacts import artifacts_table
from pinfold.analysis.runs import results_table
from pinfold.backends.submitting import waiter
from pinfold.cli.command import Result
from pinfold.cli.selection import Selected
from pinfold.cli.sets import ranking_asked
from pinfold.graph.describing import other_nodes
from pinfold.graph.planning.plans import AnyPlan, Waiting, workable_among
from pinfold.graph.scheduling.logs import (
    ASK_SCHEDULER_SECONDS,
    FOLLOW_SECONDS,
    job_output,
    read_logs,
)
from pinfold.graph.scheduling.stopping import stop_nodes
from pinfold.spec.errors import InputError
from pinfold.spec.terminal import escape_controls
from pinfold.store.documents import Document
from pinfold.workspace.results import Results, ranked_by, with_scores


def status(selection: Selected) -> Result:
    """The selected nodes, then the experiment's others: under other settings, or an earlier pin."""
    plans = selection.everything()
    results = with_scores(selection.results(plans), plans.values(), compares=False)
    if asked := ranking_asked(selection.options):
        results = ranked_by(results, selection.site, plans.values(), *asked)
    runs, artifacts = (
        ([], []) if selection.options.only else other_nodes(selection.site, plans.values())
    )
    text = results.text
    if runs:
        text += "\n\nOther runs in this store, which --only ID reaches:\n"
        text += results_table(_quiet(runs), with_origin=True)
    if artifacts:
        text += f"\n\nOther artifacts in this store:\n{artifacts_table(_quiet(artifacts))}"
    return Result(text, results.to_dict() | {"other_runs": runs, "other_artifacts": artifacts})


def _quiet(nodes: list[Document]) -> list[Document]:
    """Why a node once failed is news only when that node is asked about."""
    return [
        one | {"message": None} if one["id"] != one["name"] and one["state"] != "running" else one
        for one in nodes
    ]


def logs(selection: Selected) -> Result:
    options = selection.options
    picked = {n: plan for n, plan in selection.everything().items() if plan.node.has_job}
    if options["job"] and (options["attempt"] or options["rank"] or options["follow"]):
        raise InputError("--job prints a whole job's output once. Leave out the other options.")
    is_waiting = any(waiter(plan.folder) for plan in picked.values())
    if not (options["follow"] and is_waiting) and not any(map(_has_logs, picked.values())):
        if is_waiting:
            raise InputError("These runs are waiting to start. Add --follow to wait with them.")
        raise InputError("These runs have no logs yet. Give the options that they were run with.")
    nodes = []
    for plan in _each_as_it_starts(selection, picked):
        pieces = (
            [job_output(plan)]
            if options["job"]
            else read_logs(plan, options["attempt"], options["rank"] or 0, bool(options["follow"]))
        )
        if options.json:
            nodes.append({"log": "".join(pieces)} | selection.describe(plan))
            continue
        if len(picked) > 1:
            print(escape_controls(f"==> {plan.node.label} <=="))
        with contextlib.suppress(BrokenPipeError):
            for piece in pieces:
                # A progress bar redraws its line after a carriage return.
                print(escape_controls(re.sub(r"\r\n?", "\n", piece)), end="", flush=True)
    return Result("", Results(nodes, "").to_dict())


def stop(selection: Selected) -> Result:
    plans = selection.everything()
    has_stopped = stop_nodes(selection.site, list(plans.values()))
    results = selection.results(plans)
    return Result(results.text, results.to_dict(), int(not has_stopped))


def _has_logs(plan: AnyPlan) -> bool:
    return bool(plan.folder.logs.names() or plan.folder.submissions.count())


def _each_as_it_starts(selection: Selected, picked: Mapping[str, AnyPlan]) -> Iterator[AnyPlan]:
    """Once for each id. Without --follow, those whose inputs are not made are left out."""
    is_local, seen = selection.site.store.location.local, set()
    for name, plan in picked.items():
        while selection.options["follow"]:
            was_waiting = isinstance(plan, Waiting) and waiter(plan.folder)
            plan = selection.everything()[name] if isinstance(plan, Waiting) else plan
            if not (was_waiting or waiter(plan.folder)):
                break
            time.sleep(FOLLOW_SECONDS if is_local else ASK_SCHEDULER_SECONDS)
        yield from (one for one in workable_among([plan]) if one.id not in seen)
        seen.add(plan.id)

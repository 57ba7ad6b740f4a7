"""The verbs `metrics`, on every evaluation, and `benchmark`, on the speed of a few steps."""

import dataclasses
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from pinfold.analysis.evaluations import evaluations
from pinfold.analysis.speed import TimedRun, add_efficiency, speed_tables, timing, warmup_steps
from pinfold.analysis.summary import with_fields
from pinfold.analysis.tables import TableRow, as_csv, number, table
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.plans import Waiting
from pinfold.graph.scheduling.executor import launch
from pinfold.graph.scheduling.starting import distinct
from pinfold.nodes.train.plan.plans import RunPlan, runs_among
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.node import needs_of
from pinfold.store.runs import NodeFolder
from pinfold.workspace.experiment import Experiment
from pinfold.workspace.launching import launch_options, run_picked
from pinfold.workspace.results import Results, task_summary
from pinfold.workspace.selection import PickedNodes, Wanted

_LEAST_DEFAULT_STEPS = 20


@dataclass(frozen=True, kw_only=True, repr=False)
class MetricsResults(Results):
    metrics: list[TableRow]
    """A row for each evaluation of each run."""


def metrics(workspace: Experiment, nodes: Wanted, *, csv: bool = False) -> MetricsResults:
    """List every evaluation of the runs. `csv` makes the result's text CSV, and not a table."""
    with workspace.picking(nodes, "metrics") as picked:
        plans = distinct(picked.plans())
        runs = list(map(picked.describe, plans))
    rows = list(evaluations(plan.folder for plan in plans))
    if not rows:
        raise InputError(
            "These runs have no evaluation yet. Give the options that they were run with."
        )
    shown = [
        {
            "name": row["name"],
            "size": row["size"] or "",
            **{key: number(row[key], ",") for key in ("params", "step", "tokens")},
            **{key: ("yes" if row[key] else "") for key in ("decayed", "checkpoint")},
            **{
                k.removeprefix("eval/"): number(v, ".4f")
                for k, v in row.items()
                if k.startswith(("loss", "eval/"))
            },
        }
        for row in rows
    ]
    text = as_csv(rows).rstrip("\n") if csv else table(shown)
    return MetricsResults(nodes=runs, metrics=rows, text=text)


def benchmark(
    workspace: Experiment, nodes: Wanted, *, steps: int | None = None, force: bool = False
) -> Results:
    """Time a few steps of each run, with no checkpoint or evaluation."""
    with workspace.picking(nodes, "benchmark", force) as picked:
        plans = runs_to_time(picked)
        full_runs = list(plans.values())
        results = timed(workspace, picked, plans, steps_to_time(steps, full_runs))
    runs = cast(list[TimedRun], results.nodes)
    add_efficiency(runs, [plan.run for plan in full_runs])
    failures = "" if results.succeeded else results.text
    parts = [failures, speed_tables(runs), task_summary(full_runs, results.nodes)]
    return dataclasses.replace(results, text="\n\n".join(filter(None, parts)))


def runs_to_time(selection: PickedNodes) -> dict[str, RunPlan]:
    """Build the artifacts that the picked runs need, and return the runs' plans by name."""
    plans, graph = selection.everything(), selection.grown(selection.graph())
    if any(isinstance(plan, Waiting) for plan in plans.values()):
        needed = [need for node in graph.nodes.values() for need in needs_of(node)]
        needed += [name for name, plan in plans.items() if plan.preparation]
        inputs = graph.narrowed(filter(graph.nodes.get, needed))
        if inputs.nodes:
            ended = launch(selection.context, inputs, LaunchOptions(time.time(), trains=False))
            if ended.is_interrupted:
                raise KeyboardInterrupt
            if failure := next(iter(ended.failures.values()), None):
                raise PinfoldError(failure)
        plans = selection.everything()
    if not runs_among(plans.values()):
        selection.plans()  # Raises, and says what they wait for.
    return {name: plan for name, plan in plans.items() if isinstance(plan, RunPlan)}


def steps_to_time(asked: int | None, whole: Sequence[RunPlan]) -> int:
    untimed = max(warmup_steps(plan.run, 0) for plan in whole)
    steps = asked or max(_LEAST_DEFAULT_STEPS, 8 * untimed)
    if steps <= untimed:
        raise InputError(f"--steps must be at least {untimed + 1}: the steps before only warm up.")
    return steps


def timed(
    workspace: Experiment,
    picked: PickedNodes,
    whole: Mapping[str, RunPlan],
    steps: int,
    **changes: object,
) -> Results:
    """Time short copies of some runs. Each copy is an ordinary run, so any back end takes it."""
    moment = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    label = f"{picked.selection.overrides.get('suffix') or picked.verb}-{moment}"
    changes |= {"benchmark": "steps", "suffix": label, "train.steps": steps}
    results = run_picked(workspace, picked.varied(whole, changes), launch_options(picked))
    copies = [run for run in results.runs if run["name"].endswith(label)]
    runs = [
        with_fields(run, timing(NodeFolder.open(run["path"]), plan.run))
        for run, plan in zip(copies, whole.values(), strict=True)
    ]
    return Results(nodes=runs, text=results.text, succeeded=results.succeeded)

"""The verbs `metrics`, on every evaluation, and `benchmark`, on the speed of a few steps."""

import time
import uuid
from collections.abc import Mapping, Sequence

from pinfold.analysis.evaluations import evaluations
from pinfold.analysis.speed import add_efficiency, speed_tables, timing, warmup_steps
from pinfold.analysis.tables import as_csv, number, table
from pinfold.cli import training
from pinfold.cli.command import Result
from pinfold.cli.selection import Selection
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.graph import Graph
from pinfold.graph.planning.plans import Waiting
from pinfold.graph.scheduling.executor import launch
from pinfold.graph.scheduling.starting import distinct
from pinfold.nodes.train.plan.plans import RunPlan, runs_among
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.node import needs_of
from pinfold.store.runs import NodeFolder
from pinfold.workspace.results import task_summary

_STEPS = 20


def metrics(selection: Selection) -> Result:
    plans = distinct(selection.plans())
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
    text = as_csv(rows).rstrip("\n") if selection.options["csv"] else table(shown)
    return Result(text, {"runs": list(map(selection.describe, plans)), "metrics": rows})


def benchmark(selection: Selection) -> Result:
    named = runs_to_time(selection)
    whole = list(named.values())
    result = timed(selection, named, steps_to_time(selection, whole))
    runs = result.data["runs"]
    add_efficiency(runs, [plan.run for plan in whole])
    parts = [result.text if result.exit_code else "", speed_tables(runs), task_summary(whole, runs)]
    return Result("\n\n".join(filter(None, parts)), {"runs": runs}, result.exit_code)


def runs_to_time(selection: Selection) -> dict[str, RunPlan]:
    """By name, once the artifacts that they need have been built."""
    picked, graph = selection.everything(), selection.graph()
    if any(isinstance(plan, Waiting) for plan in picked.values()):
        needed = [need for node in graph.nodes.values() for need in needs_of(node)]
        needed += [name for name, plan in picked.items() if plan.preparation]
        inputs = Graph.of(graph.nodes, filter(graph.nodes.get, needed), selection.site.project.name)
        if inputs.nodes:
            ended = launch(selection.site, inputs, LaunchOptions(time.time(), trains=False))
            if ended.is_interrupted:
                raise KeyboardInterrupt
            for failure in ended.failures.values():
                raise PinfoldError(failure)
        picked = selection.everything()
    if not runs_among(picked.values()):
        selection.plans()  # Raises, and says what they wait for.
    return {name: plan for name, plan in picked.items() if isinstance(plan, RunPlan)}


def steps_to_time(selection: Selection, whole: Sequence[RunPlan]) -> int:
    untimed = max(warmup_steps(plan.run, 0) for plan in whole)
    steps: int = selection.options["steps"] or max(_STEPS, 8 * untimed)
    if steps <= untimed:
        raise InputError(f"--steps must be at least {untimed + 1}: the steps before only warm up.")
    return steps


def timed(selection: Selection, whole: Mapping[str, RunPlan], steps: int, **more: object) -> Result:
    """Each is a run of its own, named after the time, so that any back end can take it."""
    moment = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    label = f"{selection.options.overrides.get('suffix') or selection.options.verb}-{moment}"
    changes = {"benchmark": "steps", "suffix": label, "train.steps": steps}
    result = training.run(selection.varied(whole, more | changes))
    copies = [run for run in result.data["runs"] if run["name"].endswith(label)]
    runs = [
        run | timing(NodeFolder.open(run["path"]), plan.run)
        for run, plan in zip(copies, whole.values(), strict=True)
    ]
    return Result(result.text, {"runs": runs}, result.exit_code)

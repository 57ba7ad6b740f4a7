"""The verbs `metrics`, on every evaluation, and `benchmark`, on the speed of a few steps."""

import time
import uuid
from collections.abc import Sequence

from pinfold.cli import training
from pinfold.cli.frame import Result
from pinfold.cli.selection import Selection, distinct, task_summary
from pinfold.dispatch.plan import Plan
from pinfold.report.evaluations import evaluations
from pinfold.report.speed import add_efficiency, speed_tables, timing, warmup_steps
from pinfold.report.tables import as_csv, number, table
from pinfold.spec.errors import InputError
from pinfold.store.runs import RunFolder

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
            **{key: "yes" * bool(row[key]) for key in ("decayed", "checkpoint")},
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
    whole = selection.plans()
    result = timed(selection, whole, steps_to_time(selection, whole))
    runs = result.data["runs"]
    add_efficiency(runs, [plan.run for plan in whole])
    parts = [result.text * bool(result.exit_code), speed_tables(runs), task_summary(whole, runs)]
    return Result("\n\n".join(filter(None, parts)), {"runs": runs}, result.exit_code)


def steps_to_time(selection: Selection, whole: Sequence[Plan]) -> int:
    untimed = max(warmup_steps(plan.run, 0) for plan in whole)
    steps: int = selection.options["steps"] or max(_STEPS, 8 * untimed)
    if steps <= untimed:
        raise InputError(f"--steps must be at least {untimed + 1}: the steps before only warm up.")
    return steps


def timed(selection: Selection, whole: Sequence[Plan], steps: int) -> Result:
    """Each is a run of its own, named after the time, so that any back end can take it."""
    moment = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    label = f"{selection.options.overrides.get('suffix') or selection.options.verb}-{moment}"
    changes = {"benchmark": "steps", "suffix": label, "train.steps": steps}
    result = training.run(selection.varied([plan.run.name for plan in whole], changes))
    runs = [
        run | timing(RunFolder.open(run["path"]), plan.run)
        for run, plan in zip(result.data["runs"], whole, strict=True)
    ]
    return Result(result.text, {"runs": runs}, result.exit_code)

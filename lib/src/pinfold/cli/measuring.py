"""The verbs `metrics`, on every evaluation, and `benchmark`, on the speed of a few steps."""

import statistics
import time

from pinfold.cli import training
from pinfold.cli.frame import Result
from pinfold.cli.selection import Selection, distinct
from pinfold.report.evaluations import evaluations
from pinfold.report.tables import as_csv, duration, number, rounded, table
from pinfold.spec.errors import InputError
from pinfold.store.documents import Document
from pinfold.store.metrics import read_metrics
from pinfold.store.runs import RunFolder

_STEPS, _WARMUP_SHARE = 20, 0.25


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
    """Each is a run of its own, named after the time, so that any back end can take it."""
    steps = selection.options["steps"] or _STEPS
    if steps < 2:
        raise InputError("--steps must be at least 2: the first step compiles, and is not timed.")
    whole = selection.plans()
    overrides = selection.options.overrides
    for length in ("train.epochs", "train.tokens"):
        overrides.pop(length, None)
    label = f"{overrides.get('suffix') or 'benchmark'}-{time.strftime('%Y%m%d-%H%M%S')}"
    overrides |= {"benchmark": "steps", "suffix": label, "train.steps": steps}
    selection.options.only = [plan.run.name for plan in whole]
    result = training.run(selection)
    runs = [
        run | _timing(RunFolder.open(run["path"]), plan.run.train.total_steps)
        for run, plan in zip(result.data["runs"], whole, strict=True)
    ]
    rows = [
        {
            "name": run["name"],
            "parameters": rounded(run["parameters"]),
            "seconds a step": f"{run['step_seconds']:.3f} ± {run['step_seconds_std']:.3f}",
            "tokens/s": f"{run['tokens_per_second']:,.0f}",
            "MFU": number(run["mfu"], ".1%"),
            "whole run": duration(run["whole_run_seconds"]),
        }
        for run in runs
        if "step_seconds" in run
    ]
    text = "\n\n".join(filter(None, [result.text * bool(result.exit_code), table(rows)]))
    return Result(text, {"runs": runs}, result.exit_code)


def _timing(folder: RunFolder, whole_steps: int) -> Document:
    """Medians, after the first quarter of the steps."""
    rows = list(read_metrics(folder.metrics))
    rows = rows[max(1, int(len(rows) * _WARMUP_SHARE)) :]
    if not rows:
        return {}
    seconds, speed, mfu = (
        [row.get(f"throughput/{name}") or 0 for row in rows]
        for name in ("step_seconds", "tokens_per_second", "mfu")
    )
    return {
        "step_seconds": statistics.median(seconds),
        "step_seconds_std": statistics.pstdev(seconds),
        "tokens_per_second": statistics.median(speed),
        "mfu": statistics.median(mfu) or None,
        "whole_run_seconds": statistics.median(seconds) * whole_steps,
    }

"""Ladders as text: their plan, their prediction of the top rung, and one beside another."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from pinfold.analysis.scaling.predictions import LeftOutSize
from pinfold.analysis.tables import TableRow, rounded, table
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.forecast import RungPlan
from pinfold.spec.errors import InputError

_BLOCKS = "▁▂▃▄▅▆▇█"
_CHART_WIDTH = 96


class PairedPoint(TypedDict):
    """Two ladders' values of a metric, at one size and about the same number of tokens."""

    size: str
    tokens: int
    idea_tokens: int
    baseline: float
    idea: float
    change: float


def describe_rung(run: Run, devices: int, microbatch: int) -> RungPlan:
    """Describe a rung's batch and schedule, given the devices and microbatch it would get."""
    train = run.train
    return {
        "batch_tokens": train.tokens_per_step,
        "devices": devices,
        "accumulation": max(
            1, train.batch_size * run.execution.mesh.tensor // (devices * microbatch)
        ),
        "lr": run.optimizer.lr,
        "warmup_steps": run.schedule.warmup_steps(train.total_steps, train.tokens_per_step),
        "milestones": run.milestones,
    }


def ladder_plan(runs: Sequence[Run], described: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        {
            "size": rung["rung"]["size"],
            "non-embedding parameters": f"{rung['non_embedding_parameters']:,}",
            **{
                key.replace("_", " "): f"{rung[key]:,}"
                for key in ("batch_tokens", "devices", "accumulation")
            },
            "lr": f"{rung['lr']:.4e}",
            "warmup": f"{rung['warmup_steps']:,}",
            "checkpoints around decays": " ".join(map(str, rung["milestones"])),
        }
        for rung in described
    ]
    title = "learning rate over the run, as a share of its peak"
    charts = [{"size": run.get("rung.size"), title: _chart(run)} for run in runs]
    return f"{table(rows)}\n\n{table(charts)}"


def left_out_text(found: LeftOutSize) -> str:
    size = f"{rounded(found['params'])} parameters"
    if not found["points"]:
        return f"Without the largest size, {size}, nothing can be predicted. {found['message']}"
    rows = [
        {
            "tokens": rounded(point["tokens"]),
            "predicted": f"{point['predicted']:.4f}",
            "measured": f"{point['loss']:.4f}",
            "error": f"{point['error']:+.2%}",
        }
        for point in found["points"][:20]
    ]
    return f"The loss at {size}, predicted from the smaller sizes alone:\n{table(rows)}"


def compare(
    baseline: Sequence[TableRow], idea: Sequence[TableRow], metric: str
) -> list[PairedPoint]:
    """Pair two ladders' points by size, and by tokens to within 10%.

    The token counts need not be equal, because another batch size rounds them differently.
    """
    baseline_means, idea_means = _means(baseline, metric), _means(idea, metric)
    rows = []
    for (size, tokens), value in baseline_means.items():
        near = [(abs(math.log(t / tokens)), t) for s, t in idea_means if s == size]
        if near and min(near)[0] < 0.1:
            other = min(near)[1]
            rows.append(
                PairedPoint(
                    size=size,
                    tokens=tokens,
                    idea_tokens=other,
                    baseline=value,
                    idea=idea_means[size, other],
                    change=idea_means[size, other] - value,
                )
            )
    if not rows:
        raise InputError(f"The two have no size and length in common at which both have {metric}.")
    return rows


def comparison_text(rows: Sequence[PairedPoint], metric: str) -> str:
    shown = [
        {
            "size": row["size"],
            "tokens": rounded(row["tokens"]),
            "baseline": f"{row['baseline']:.4f}",
            "idea": f"{row['idea']:.4f}",
            "change": f"{row['change']:+.4f}",
        }
        for row in rows
    ]
    lower = sum(row["change"] < 0 for row in rows)
    return f"{table(shown)}\n\nThe idea's {metric} is lower at {lower} of {len(rows)} points."


def _means(rows: Sequence[TableRow], metric: str) -> dict[tuple[str, int], float]:
    values: dict[tuple[str, int], list[float]] = {}
    for row in sorted(rows, key=lambda row: (row["params"], row["tokens"])):
        if row.get(metric) is not None:
            size = row["size"] or rounded(row["params"])
            values.setdefault((size, row["tokens"]), []).append(row[metric])
    return {key: statistics.fmean(seeds) for key, seeds in values.items()}


def _chart(run: Run) -> str:
    """Chart the learning rate. A column shows its steps' lowest rate, so no decay is missed."""
    last, milestones = run.train.total_steps, run.milestones
    columns = min(_CHART_WIDTH, last)
    shares = []
    for column in range(columns):
        first, end = column * last // columns + 1, (column + 1) * last // columns
        steps = [first, end, *(step for step in milestones if first <= step <= end)]
        shares.append(min(map(run.lr_at, steps)) / (run.optimizer.lr or 1))
    return "".join(_BLOCKS[round(min(1, share) * (len(_BLOCKS) - 1))] for share in shares)

"""What a benchmark measured."""

import statistics
from collections.abc import Sequence
from typing import TypedDict, cast

from pinfold.analysis.summary import NodeSummary
from pinfold.analysis.tables import number, rounded, table
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.durations import duration
from pinfold.store.metrics import read_metrics
from pinfold.store.records import HardwareFacts
from pinfold.store.runs import NodeFolder

_WHAT_VARIES = "± is the standard deviation between the timed steps of one run."
_WARMUP_SHARE = 0.25


class Timing(TypedDict, total=False):
    """A benchmark's speed and memory. It is empty if no step was timed."""

    step_seconds: float
    step_seconds_std: float
    samples_per_second: float
    samples_per_second_std: float
    tokens_per_second: float | None
    mfu: float | None
    data_wait_share: float | None
    peak_memory_gib: float | None
    whole_run_seconds: float
    hardware: HardwareFacts
    attention: str | None
    microbatch: int | None
    scaling_efficiency: float | None
    loader_samples_per_second: float
    allreduce_gb_per_second: float


class TimedRun(NodeSummary, Timing):
    """A short copy of a run, with what was measured on it."""


class TimedProbe(TimedRun):
    probe: str
    """What `tune` changed for this run."""
    memory_gib: float
    """The estimated memory of a device."""


def warmup_steps(run: Run, steps: int) -> int:
    """Return how many steps to leave untimed.

    The first step compiles, and meanwhile each loader process reads two batches ahead.
    """
    return max(1 + 2 * run.execution.loader_workers, int(steps * _WARMUP_SHARE))


def timing(folder: NodeFolder, whole: Run) -> Timing:
    """Measure a benchmark from its metrics. Rates are totals over time, so stalls count."""
    rows = list(read_metrics(folder.metrics))
    rows = rows[warmup_steps(whole, len(rows)) :]
    if not rows:
        return {}
    seconds, speed, mfu, waited, memory = (
        [row.get(f"throughput/{name}") or 0 for row in rows]
        for name in ("step_seconds", "tokens_per_second", "mfu", "data_seconds", "peak_memory_gib")
    )
    *_, attempt = (attempt for attempt in folder.attempts() if "hardware" in attempt)
    mean = statistics.fmean(seconds)
    samples = whole.train.batch_size * whole.objective_settings.most_rows_per_example
    return {
        "step_seconds": mean,
        "step_seconds_std": statistics.pstdev(seconds),
        "samples_per_second": samples / mean,
        "samples_per_second_std": statistics.pstdev(
            samples / step_seconds for step_seconds in seconds
        ),
        "tokens_per_second": statistics.fmean(speed, seconds),
        "mfu": statistics.fmean(mfu, seconds) or None,
        "data_wait_share": sum(waited) / sum(seconds) if whole.engine_name == "torch" else None,
        "peak_memory_gib": max(memory) or None,
        "whole_run_seconds": mean * whole.train.total_steps,
        "hardware": attempt["hardware"],
        "attention": attempt.get("attention"),
        "microbatch": attempt.get("microbatch"),
        **cast(Timing, attempt.get("probes", {})),
    }


def add_efficiency(timed: Sequence[TimedRun], runs: Sequence[Run]) -> None:
    """Add each run's speed per device, relative to the same model's run on the fewest devices."""
    groups: dict[str, list[TimedRun]] = {}
    for measured, run in zip(timed, runs, strict=True):
        if "hardware" in measured:
            work = (
                run.model,
                run.components,
                run.engine,
                run.objective_settings,
                run.lora,
                run.train.seq_len,
                run.train.precision,
            )
            groups.setdefault(str(work), []).append(measured)
    for group in groups.values():
        counts = [measured["hardware"]["devices"] for measured in group]
        per_device = [
            measured["samples_per_second"] / n for measured, n in zip(group, counts, strict=True)
        ]
        for measured, count, speed in zip(group, counts, per_device, strict=True):
            is_larger = count > min(counts)
            measured["scaling_efficiency"] = (
                speed / per_device[counts.index(min(counts))] if is_larger else None
            )


def speed_tables(runs: Sequence[TimedRun]) -> str:
    timed = [run for run in runs if "step_seconds" in run]
    speeds = [
        {
            "name": run["name"],
            "parameters": rounded(run["parameters"] or 0),
            "seconds a step": f"{run['step_seconds']:.3f} ± {run['step_seconds_std']:.3f}",
            "samples/s": f"{run['samples_per_second']:,.1f} ± {run['samples_per_second_std']:.1f}",
            "tokens/s": f"{run['tokens_per_second']:,.0f}",
            "efficiency": number(run["scaling_efficiency"], ".3f"),
            "MFU": number(run["mfu"], ".1%"),
            "whole run": duration(run["whole_run_seconds"]),
        }
        for run in timed
    ]
    details = [
        {
            "name": run["name"],
            "hardware": f"{run['hardware']['devices']} x {run['hardware']['kind']}",
            "waiting for data": number(run["data_wait_share"], ".0%"),
            "loader alone, samples/s": number(run.get("loader_samples_per_second"), ",.1f"),
            "all-reduce GB/s": number(run.get("allreduce_gb_per_second"), ",.2f"),
            "peak GiB": number(run["peak_memory_gib"], ",.2f"),
        }
        for run in timed
    ]
    return "\n\n".join(filter(None, [table(speeds), table(details), _WHAT_VARIES if timed else ""]))


def probe_table(ranked: Sequence[TimedProbe]) -> str:
    rows = [
        {
            "rank": str(place),
            "seconds a step": f"{run['step_seconds']:.3f} ± {run['step_seconds_std']:.3f}",
            "tokens/s": f"{run['tokens_per_second']:,.0f}",
            "MFU": number(run["mfu"], ".1%"),
            "attention": run["attention"] or "",
            "microbatch": str(run["microbatch"]),
            "estimated GiB": f"{run['memory_gib']:,.2f}",
            "probe": run["probe"],
        }
        for place, run in enumerate(ranked, 1)
    ]
    return f"{table(rows)}\n{_WHAT_VARIES}" if rows else ""

"""The most that the growing nodes of a graph can still cost, as `plan` gives it."""

from collections.abc import Mapping, Sequence
from typing import Any

from pinfold.analysis.summary import MostCost, NodeSummary
from pinfold.spec.durations import duration
from pinfold.store.runs import FINAL_STATES


def add_most_cost(summaries: Sequence[NodeSummary]) -> None:
    """Add `most` to the summary of each growing node.

    Nodes that it has yet to choose are priced as the costliest run that it has asked for so far.
    """
    by_name: dict[str, Mapping[str, Any]] = {summary["name"]: summary for summary in summaries}
    for summary in summaries:
        if "grown" not in summary:
            continue
        grown = [by_name[name] for name in summary["grown"] if name in by_name]
        unknown = sum(node.get("nodes_left", 0) for node in (summary, *grown))
        jobs = [node for node in grown if node["kind"] in ("run", "function")]
        planned = [node for node in jobs if node["state"] not in FINAL_STATES]
        summary["most"] = MostCost(
            nodes=len(planned) + unknown,
            hours=_most_of("hours", jobs, planned, unknown),
            gpu_hours=_most_of("gpu_hours", jobs, planned, unknown),
        )


def most_cost_text(summaries: Sequence[Mapping[str, Any]]) -> str:
    lines = []
    for summary in summaries:
        if not (most := summary.get("most")) or not most["nodes"]:
            continue
        line = f"{summary['name']} takes at most {most['nodes']:,} more runs and artifacts."
        if most["hours"]:
            gpu_hours = f" and {most['gpu_hours']:,.1f} GPU-hours" if most["gpu_hours"] else ""
            line += (
                f" If none costs more than its costliest so far, that is at most "
                f"{duration(most['hours'] * 3600)} of steps{gpu_hours}."
            )
        if limit := summary.get("max_gpu_hours"):
            line += f" It stops before its runs pass {limit:g} H100-hours."
        lines.append(line)
    return "\n".join(lines)


def _most_of(
    key: str, jobs: Sequence[Mapping[str, Any]], planned: Sequence[Mapping[str, Any]], unknown: int
) -> float | None:
    if not (costs := [node[key] for node in jobs if node.get(key) is not None]):
        return None
    return float(sum(node.get(key) or 0 for node in planned) + unknown * max(costs))

"""The nodes that are not runs, as the contract's JSON and as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from pinfold.analysis.summary import NodeSummary
from pinfold.analysis.tables import cell, printable, short_path, table
from pinfold.store.damage import record_faults
from pinfold.store.outputs import STRAY, output_faults
from pinfold.store.runs import NodeFolder, Status

_MOST_METRICS = 4


def describe_artifact(header: Mapping[str, Any], folder: NodeFolder, status: Status) -> NodeSummary:
    """`header` is a record, or what a record will start with. A damaged output is not `done`."""
    record, state, message = status.record, status.state, status.message
    faults = output_faults(folder, record) if record and state == "done" else []
    if faults:
        fix = "Move it away." if faults[0].why == STRAY else "Launch again, which makes it anew."
        state, message = "failed", f"{faults[0]} {fix}"
    summary: NodeSummary = {
        "name": header["name"],
        "id": header["id"],
        "kind": "function",
        "state": state,
        "path": str(folder.output),
        "final": status.metrics,
        "message": message,
        "damage": list(map(str, faults + (record_faults(folder, record) if record else []))),
        "pin": header.get("harness", {}).get("rev"),
        "dirty": bool(header.get("harness", {}).get("dirty")),
        "job": status.job,
        "waits_for": [],
    }
    return summary | {"model": header["scored"]["name"]} if "scored" in header else summary


def artifacts_table(artifacts: Sequence[NodeSummary]) -> str:
    def row(one: NodeSummary) -> dict[str, str]:
        job = one["job"] if one["state"] != "done" else None
        is_queued = bool(job and job["state"] == "queued")
        # An evaluation's have a table of their own.
        final = {} if one.get("model") else one["final"]
        metrics = [f"{name} {cell(value)}" for name, value in final.items()]
        shown = ", ".join(metrics[:_MOST_METRICS]) + (
            ", ..." if len(metrics) > _MOST_METRICS else ""
        )
        return {
            "artifact": one["name"] or "",
            "id": one["id"],
            "state": one["state"]
            + (" (queued)" if is_queued else "")
            + (" (dirty)" if one["dirty"] else ""),
            "job": job.get("id", "") if job else "",
            "result": printable(one.get("winner") or shown),
            "folder": short_path(one["path"]) if one["state"] == "done" else "",
        }

    notes = [f"{one['name']}: {printable(one['message'])}" for one in artifacts if one["message"]]
    return "\n\n".join(filter(None, [table(list(map(row, artifacts))), "\n".join(notes)]))


def graph_table(nodes: Sequence[NodeSummary]) -> str:
    """Each with what it needs, and what a launch would do about it."""
    return table(
        [
            {
                "node": one["name"],
                "kind": one["kind"],
                "id": one["id"] + ("*" if one["provisional"] else ""),
                "a launch would": one["action"],
                "needs": ", ".join(one["needs"]),
            }
            for one in nodes
        ]
    )

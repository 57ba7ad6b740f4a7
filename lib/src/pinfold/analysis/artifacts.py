"""The nodes that are not runs, as the contract's JSON and as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from pinfold.analysis.summary import NodeSummary
from pinfold.analysis.tables import cell, listed, printable, short_path, table
from pinfold.store.damage import record_faults
from pinfold.store.outputs import STRAY, is_freed, output_faults
from pinfold.store.runs import NodeFolder, Status, is_dirty

_MOST_METRICS = 4
_MOST_NEEDS = 8


def describe_artifact(header: Mapping[str, Any], folder: NodeFolder, status: Status) -> NodeSummary:
    """Summarize an artifact, which counts as failed if its output is damaged.

    `header` is a record, or the fields that a record will start with.
    """
    record, state, message = status.record, status.state, status.message
    faults = output_faults(folder, record) if record and state == "done" else []
    if faults and is_freed(folder):
        state, message, faults = "planned", "`pinfold gc` has deleted its output.", []
    elif faults:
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
        "dirty": is_dirty(header),
        "job": status.job,
        "waits_for": [],
    }
    return summary | {"model": header["scored"]["name"]} if "scored" in header else summary


def artifacts_table(artifacts: Sequence[NodeSummary]) -> str:
    def row(artifact: NodeSummary) -> dict[str, str]:
        job = artifact["job"] if artifact["state"] != "done" else None
        is_queued = bool(job and job["state"] == "queued")
        # An evaluation's metrics have a table of their own.
        final = {} if artifact.get("model") else artifact["final"]
        metrics = [f"{name} {cell(value)}" for name, value in final.items()]
        shown = ", ".join(metrics[:_MOST_METRICS]) + (
            ", ..." if len(metrics) > _MOST_METRICS else ""
        )
        return {
            "artifact": artifact["name"] or "",
            "id": artifact["id"],
            "state": artifact["state"]
            + (" (queued)" if is_queued else "")
            + (" (dirty)" if artifact["dirty"] else ""),
            "job": job.get("id", "") if job else "",
            "result": printable(artifact.get("winner") or artifact.get("verdict") or shown),
            "folder": short_path(artifact["path"]) if artifact["state"] == "done" else "",
        }

    notes = [
        f"{artifact['name']}: {printable(artifact['message'])}"
        for artifact in artifacts
        if artifact["message"]
    ]
    return "\n\n".join(filter(None, [table(list(map(row, artifacts))), "\n".join(notes)]))


def graph_table(nodes: Sequence[NodeSummary]) -> str:
    """Return a table of nodes, with what each needs and what a launch would do about it."""
    return table(
        [
            {
                "node": node["name"],
                "kind": node["kind"],
                "id": node["id"] + ("*" if node["provisional"] else ""),
                "a launch would": node["action"],
                "needs": listed(node["needs"], _MOST_NEEDS),
            }
            for node in nodes
        ]
    )

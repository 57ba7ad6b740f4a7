"""A list of runs, as the contract's JSON and as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from pinfold.analysis.comparable import headline_metrics
from pinfold.analysis.summary import NodeSummary
from pinfold.analysis.tables import number, printable, short_path, table
from pinfold.spec.durations import duration
from pinfold.store.damage import curve_faults, export_faults, record_faults
from pinfold.store.runs import NodeFolder, Status, is_dirty


def describe_run(header: Mapping[str, Any], folder: NodeFolder, status: Status) -> NodeSummary:
    """Summarize a run. `header` is a record, or the fields that a record will start with."""
    record = status.record
    made = record["exports"] if record else {}
    faults = {name: export_faults(folder, record, name, "quick") for name in made if record}
    exports = {
        name: {"path": str(folder.location / name)}
        | {key: value for key, value in made[name].items() if key != "files"}
        for name in faults
        if not faults[name]
    }
    # An export whose whole folder is gone was deleted, and is not damaged.
    damage = [
        damaged[0] for n, damaged in faults.items() if damaged and (folder.location / n).exists()
    ]
    if record:
        damage += record_faults(folder, record)
        if status.state != "running":
            damage += curve_faults(folder, record, thorough=False)
    return {
        "name": header["name"],
        "id": header["id"],
        "kind": "run",
        "state": status.state,
        "path": str(folder.location),
        "parameters": header.get("parameters"),
        "steps": header.get("steps"),
        "tokens": header.get("tokens"),
        "trained_parameters": header.get("trained_parameters"),
        "non_embedding_parameters": header.get("non_embedding_parameters"),
        "recipe": header.get("recipe"),
        "scale": header.get("scale"),
        "pin": header.get("harness", {}).get("rev"),
        "rung": header.get("spec", {}).get("rung"),
        "milestones": header.get("milestones", []),
        "step": status.step,
        "dirty": is_dirty(header),
        "message": status.message,
        "final": status.metrics,
        "tokens_per_second": folder.speed(record) if record else None,
        "damage": list(map(str, damage)),
        "weights_sha256": record.get("weights_sha256") if record else None,
        "exports": exports,
        "job": status.job,
        "waits_for": [],
        "reused_for": None,
    }


def results_table(
    runs: Sequence[Mapping[str, Any]], summary: str = "", with_origin: bool = False
) -> str:
    def row(run: Mapping[str, Any]) -> dict[str, str]:
        final, export = run["final"], run["exports"].get("hf")
        job = run["job"] if run["state"] != "done" else None
        is_queued = bool(job and job["state"] == "queued")
        losses: tuple[str, ...] = (
            "train/loss",
            "eval/loss",
            "eval/loss_with_padding",
            "train/reward",
        )
        losses += (*headline_metrics(), "eval/teacher_kl")
        return {
            "name": run["name"] or "",
            "id": run["id"],
            "state": _state(run) + (" (queued)" if is_queued else ""),
            **(
                {"scale": run["scale"] or "", "pin": (run["pin"] or "")[:12]} if with_origin else {}
            ),
            "job": job.get("id", "") if job else "",
            "step": f"{run['step']:,}/{run['steps']:,}" if run["steps"] else "",
            **(_progress(run) if run["rung"] and run["steps"] else {}),
            **{name: number(final.get(name), ".4f") for name in losses},
            "tokens/s": number(run["tokens_per_second"], ",.0f"),
            "verified export": short_path(export["path"]) if export else "",
        }

    notes = [f"{run['name']}: {printable(run['message'])}" for run in runs if run["message"]]
    notes += [f"{run['name']}: {printable(fault)}" for run in runs for fault in run["damage"]]
    notes += [
        f"{run['name']} is queued: {printable(run['job']['detail'])}"
        for run in runs
        if run["job"] and run["job"]["state"] == "queued" and run["job"]["detail"]
    ]
    return "\n\n".join(filter(None, [table([row(run) for run in runs]), summary, "\n".join(notes)]))


def _state(run: Mapping[str, Any]) -> str:
    notes = {"(reused)": run["reused_for"], "(dirty)": run["dirty"]}
    return " ".join([run["state"], *(note for note in notes if notes[note])])


def _progress(run: Mapping[str, Any]) -> dict[str, str]:
    passed = sum(step <= run["step"] for step in run["milestones"])
    return {
        "progress": f"{100 * run['step'] // run['steps']}%",
        "milestones": f"{passed}/{len(run['milestones'])}" if run["milestones"] else "",
    }


def plan_table(runs: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        {
            "name": run["name"],
            "id": run["id"] + ("*" if run["provisional"] else ""),
            "state": _state(run),
            **{name: number(run[name], ",") for name in ("parameters", "steps", "tokens")},
            "microbatch": number(run["microbatch"], "d"),
            "GiB/device": number(run["memory_gib"], ",.2f"),
            "XLA's GiB": number(run.get("exact", {}).get("memory_gib"), ",.2f"),
            "fits": {True: "yes", False: "no", None: ""}[run["fits"]],
            "time": duration(run["hours"] * 3600) if run["hours"] else "",
            "GPU-hours": number(run["gpu_hours"] or None, ",.1f"),
        }
        for run in runs
    ]
    notes = list(dict.fromkeys(n for run in runs if run["hardware"] for n in _plan_notes(run)))
    if any(run["provisional"] and not run["waits_for"] for run in runs):
        notes.append("* Provisional: the data has no fixed revision, and `run` has yet to hash it.")
    return "\n\n".join(filter(None, [table(rows), "\n".join(notes)]))


def _plan_notes(run: Mapping[str, Any]) -> list[str]:
    hardware = run["hardware"]
    size = hardware["memory_gib"] and f" with {hardware['memory_gib']:,.1f} GiB usable each"
    speed = run["hours"] and f" The time is that of the steps alone, at {run['mfu']:.0%} MFU."
    count = (
        f"{hardware['devices'] or 'some'} {'chips of a' if hardware['platform'] == 'tpu' else 'x'}"
    )
    size = size or ", whose memory is unknown and so unchecked (see accelerator and memory_gib)"
    kernel = f" Attention is {run['attention']}." if run["attention"] else ""
    where = f"On {count} {hardware['kind']}{size}.{kernel}{speed or ''}"
    stand_in = "exact" in run and run["exact"]["platform"] != hardware["platform"]
    warning = "XLA compiled for this machine's CPU, whose figure only stands in for that device's."
    return [
        where,
        f"Beside that, a node needs up to {run['host_memory_gib']:,.1f} GiB of memory and "
        f"{run['disk_gib']:,.1f} of disk, and a run {run['store_gib']:,.1f} in the store.",
        *([warning] if stand_in else []),
        *(f"`run` would refuse: {p}" for p in run["problems"]),
    ]


def exports_table(runs: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        {
            "name": run["name"],
            "step": str(export["step"]),
            "path": short_path(export["path"]),
            **{
                f"error, {k.replace('_', ' ')}": f"{v:.1e}"
                for k, v in export["logit_error"].items()
            },
        }
        for run in runs
        for export in run["exports"].values()
    ]
    return table(rows)

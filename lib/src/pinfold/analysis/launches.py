"""The history of an experiment's launches: what each changed, what it found, and what it cost."""

import collections
import datetime
import difflib
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypedDict

from pinfold.analysis.comparable import comparable_groups, usual_metrics
from pinfold.analysis.tables import cell, counted, listed, printable
from pinfold.project.ids.differences import differences, facts
from pinfold.spec.durations import duration
from pinfold.store.launches import LaunchedNode, StoredLaunch
from pinfold.store.records import Attempt, Record, without_timings
from pinfold.store.runs import FINAL_STATES, Status, is_artifact

_MOST_LISTED = 6
_JOB_KINDS = ("run", "function")


class LaunchCost(TypedDict):
    """What the jobs of one launch took, without their time in a queue."""

    jobs: int
    seconds: float
    gpu_hours: float


class LaunchChanges(TypedDict):
    """How a launch differs from the one before it."""

    files: list[str]
    options: bool
    nodes: list[str]
    """Each setting or input that differs between nodes of the same name."""
    added: list[str]
    removed: list[str]


class LaunchSummary(TypedDict):
    id: str
    started: str
    verb: str
    note: str | None
    scale: str | None
    options: list[str]
    state: str
    changes: LaunchChanges | None
    result: str
    cost: LaunchCost
    nodes: list[LaunchedNode]
    withheld: list[str]


def summarize_launches(
    launches: Sequence[StoredLaunch], statuses: Mapping[str, Status]
) -> list[LaunchSummary]:
    """Summarize launches that are in order of time. `statuses` has every stored node, by id."""
    records = {node_id: status.record for node_id, status in statuses.items() if status.record}
    attempts = collections.defaultdict[str | None, list[tuple[Record, Attempt]]](list)
    for record in records.values():
        for attempt in record["attempts"]:
            attempts[attempt.get("launch")].append((record, attempt))
    summaries: list[LaunchSummary] = []
    before: tuple[StoredLaunch, list[LaunchedNode]] | None = None
    for launch in launches:
        start, own = launch.start, attempts[launch.start["id"]]
        nodes = _nodes_of(launch, own, statuses)
        started = datetime.datetime.fromtimestamp(start["started"], datetime.UTC)
        summaries.append(
            LaunchSummary(
                id=start["id"],
                started=started.isoformat(timespec="seconds"),
                verb=start["verb"],
                note=start["note"],
                scale=start["scale"],
                options=start["options"],
                state=_state_of(launch, nodes),
                changes=_changes(*before, launch, nodes, records) if before else None,
                result=_result(nodes, records),
                cost=_cost(own, statuses),
                nodes=nodes,
                withheld=start["withheld"],
            )
        )
        before = before if start["verb"] == "restore" else (launch, nodes)
    return summaries


def history_text(summaries: Sequence[LaunchSummary]) -> str:
    blocks = []
    for launch in summaries:
        cost, changes = launch["cost"], launch["changes"]
        spent = (
            f"{counted(cost['jobs'], 'job')}, {duration(cost['seconds'])}"
            if cost["jobs"]
            else "nothing"
        )
        lines = {
            "note": launch["note"],
            "options": shlex.join(launch["options"]),
            "changed": changes and _changes_text(changes),
            "result": launch["result"],
            "cost": launch["verb"] != "restore"
            and spent + (f", {cost['gpu_hours']:,.2f} GPU-hours" if cost["gpu_hours"] else ""),
        }
        when = launch["started"].replace("T", " ").replace("+00:00", " UTC")
        rows = [f"  {label:8} {printable(text)}" for label, text in lines.items() if text]
        blocks.append("\n".join([f"{launch['id']}  {when}  {launch['state']}", *rows]))
    return "\n\n".join(blocks)


def code_diff(
    old: Mapping[str, str], new: Mapping[str, str], read: Callable[[str], bytes]
) -> Iterator[str]:
    """Yield the lines of a unified diff between two launches' files, which are given by hash."""
    for name in _changed_files(old, new):
        before, after = (
            read(side[name]).decode(errors="replace").splitlines() if name in side else []
            for side in (old, new)
        )
        yield from difflib.unified_diff(before, after, f"a/{name}", f"b/{name}", lineterm="")


def _changed_files(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]


def _nodes_of(
    launch: StoredLaunch, attempts: Sequence[tuple[Record, Attempt]], statuses: Mapping[str, Status]
) -> list[LaunchedNode]:
    """Return a launch's nodes as it left them. Where it did not see them end, records tell."""
    reports = (end["nodes"] for end in (launch.end, launch.background) if end)
    nodes = {node["name"]: node for report in reports for node in report}
    if launch.end and launch.end["state"] != "detached":
        return list(nodes.values())
    for name, node in nodes.items():
        if node["state"] == "running":  # That was when the launcher left.
            status = statuses.get(node["id"]) if node["kind"] in _JOB_KINDS else None
            nodes[name] = node | {"state": status.state if status else "planned"}
    names = {node["id"]: name for name, node in nodes.items() if node["kind"] in _JOB_KINDS}
    for record, attempt in attempts:
        name, is_latest = names.get(record["id"], record["name"]), attempt is record["attempts"][-1]
        state = statuses[record["id"]].state if is_latest else attempt["outcome"]
        nodes[name] = LaunchedNode(
            name=name,
            id=record["id"],
            kind="function" if is_artifact(record) else "run",
            state=state,
            final=without_timings(record["final"]) if state in FINAL_STATES else {},
            winner=None,
            verdict=None,
            message=attempt.get("message"),
        )
    return list(nodes.values())


def _state_of(launch: StoredLaunch, nodes: Sequence[LaunchedNode]) -> str:
    if launch.start["verb"] == "restore":
        return "saved"
    if launch.end and launch.end["state"] != "detached":
        return launch.end["state"]
    states = {node["state"] for node in nodes}
    for state in ("running", "failed"):
        if state in states:
            return state
    return "done" if launch.end and states <= set(FINAL_STATES) else "unfinished"


def _changes(
    earlier: StoredLaunch,
    earlier_nodes: Sequence[LaunchedNode],
    launch: StoredLaunch,
    nodes: Sequence[LaunchedNode],
    records: Mapping[str, Record],
) -> LaunchChanges:
    changes = LaunchChanges(
        files=_changed_files(earlier.start["code"], launch.start["code"]),
        options=False,
        nodes=[],
        added=[],
        removed=[],
    )
    if launch.start["verb"] == "restore":
        return changes
    old, new = ({node["name"]: node["id"] for node in side} for side in (earlier_nodes, nodes))
    moved = (
        str(difference)
        for name, node_id in new.items()
        if old.get(name) != node_id and old.get(name) in records and node_id in records
        for difference in differences(facts(records[old[name]]), facts(records[node_id]))
    )
    return changes | {
        "options": earlier.start["options"] != launch.start["options"],
        "nodes": list(dict.fromkeys(moved)),
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
    }


def _changes_text(changes: LaunchChanges) -> str:
    parts = [
        listed(changes["files"], _MOST_LISTED),
        "the options" if changes["options"] else "",
        listed(changes["nodes"], _MOST_LISTED),
        changes["added"] and f"added {listed(changes['added'], _MOST_LISTED)}",
        changes["removed"] and f"without {listed(changes['removed'], _MOST_LISTED)}",
    ]
    return "; ".join(str(part) for part in parts if part) or "nothing"


def _result(nodes: Sequence[LaunchedNode], records: Mapping[str, Record]) -> str:
    """Return the conclusions of a launch's searches and comparisons, or else its best metrics."""
    jobs = [node for node in nodes if node["kind"] in _JOB_KINDS]
    counts = collections.Counter(node["state"] for node in jobs)
    sentences = (
        [", ".join(f"{count} {state}" for state, count in counts.items()) + "."] if jobs else []
    )
    conclusions = [
        f"{node['name']}: {node['message'] or f'{node["winner"]} won.'}"
        for node in nodes
        if (node["state"] == "done" and (node["winner"] or node["verdict"]))
        or (node["state"] == "failed" and node["kind"] not in _JOB_KINDS)
    ]
    if conclusions:
        return " ".join([*sentences, *conclusions])
    done = [node for node in jobs if node["state"] == "done" and node["id"] in records]
    best = list(_best_runs([node for node in done if node["kind"] == "run"], records))
    sentences += best[:_MOST_LISTED]
    if not best and (last := next((node for node in reversed(done) if node["final"]), None)):
        metrics = [f"{name} {cell(value) or 'not finite'}" for name, value in last["final"].items()]
        sentences.append(f"{last['name']} has {listed(metrics, _MOST_LISTED)}.")
    return " ".join(sentences)


def _best_runs(runs: Sequence[LaunchedNode], records: Mapping[str, Record]) -> Iterator[str]:
    """Yield a sentence on the best of each group of runs that can be compared."""
    facts_by_id = {run["id"]: facts(records[run["id"]]) for run in runs}
    by_metric: dict[tuple[str, bool], list[LaunchedNode]] = {}
    for run in runs:
        *_, (metric, is_highest_best) = usual_metrics(facts_by_id[run["id"]]).items()
        if run["final"].get(metric) is not None:
            by_metric.setdefault((metric, is_highest_best), []).append(run)
    for (metric, is_highest_best), scored in by_metric.items():
        choose, word = (max, "highest") if is_highest_best else (min, "lowest")
        for group in comparable_groups(scored, lambda run: facts_by_id[run["id"]], metric):
            best = choose(group, key=lambda run: run["final"][metric] or 0.0)
            among = f", the {word} of {len(group)}" if len(group) > 1 else ""
            yield f"{best['name']} has {metric} {best['final'][metric]:.4f}{among}."


def _cost(attempts: Sequence[tuple[Record, Attempt]], statuses: Mapping[str, Status]) -> LaunchCost:
    cost = LaunchCost(jobs=len({record["id"] for record, _ in attempts}), seconds=0, gpu_hours=0)
    for record, attempt in attempts:
        started = datetime.datetime.fromisoformat(attempt["started"]).timestamp()
        if "ended" in attempt:
            seconds = datetime.datetime.fromisoformat(attempt["ended"]).timestamp() - started
        else:  # Nobody wrote down when a killed worker ended.
            is_live = (
                attempt is record["attempts"][-1] and statuses[record["id"]].state == "running"
            )
            seconds = time.time() - started if is_live else 0
        cost["seconds"] += seconds
        cost["gpu_hours"] += seconds / 3600 * _accelerators_of(attempt)
    return cost


def _accelerators_of(attempt: Attempt) -> int:
    if hardware := attempt.get("hardware"):
        return int(hardware.get("devices") or 0) if hardware.get("platform") != "cpu" else 0
    asked = attempt.get("resources", {}).get("accelerator")
    count = str(asked).partition(":")[2]
    return (int(count) if count.isdecimal() else 1) if asked else 0

"""The verb `diff`."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.analysis.tables import table
from pinfold.project.ids.differences import Difference, differences, facts, merged, shown
from pinfold.project.locks.lock import Lock
from pinfold.project.project import LOCK, MANIFEST, Project
from pinfold.project.reproduce import contracts
from pinfold.project.reproduce.results import COMMITTED_SCALES, final_metrics, read_results
from pinfold.spec.errors import InputError
from pinfold.spec.node import Scale
from pinfold.store.objects import read_object
from pinfold.store.records import SettingsJson
from pinfold.store.runs import RUN_ID
from pinfold.workspace.projects import find_run, with_store
from pinfold.workspace.result import Result


@dataclass(frozen=True, kw_only=True, repr=False)
class Diff(Result):
    a: str
    b: str
    differences: list[Difference]


def diff(a: str, b: str, *, scale: Scale = "full") -> Diff:
    """Show what differs between two sides. Each is a run's path, or an experiment with options."""
    changes = differences(_side(a, scale), _side(b, scale))
    if any(change.section == "packages" and change.name != "lock" for change in changes):
        changes = [change for change in changes if change.name != "lock"]
    rows = [
        {
            " ": "" if index and changes[index - 1].section == change.section else change.section,
            "  ": change.name,
            f"A: {a}": shown(change.a),
            f"B: {b}": shown(change.b),
        }
        for index, change in enumerate(changes)
    ]
    text = table(rows, align_numbers=False) or "Nothing differs."
    return Diff(a=a, b=b, differences=changes, text=text)


def _side(text: str, scale: str) -> dict[str, SettingsJson]:
    if Path(text, MANIFEST).exists():
        return _experiment(Project.find(text), scale, [])
    if "://" in text or Path(text).exists():
        return _run(text)
    if RUN_ID.fullmatch(text):
        return _run(with_store(text))
    try:
        name, *options = shlex.split(text)
    except ValueError:
        raise InputError(
            f"{text!r} is neither a run's path nor an experiment with options."
        ) from None
    return _experiment(Project.find(name), scale, options)


def _run(path: str) -> dict[str, SettingsJson]:
    folder = find_run(path)
    record = folder.record()
    lock_hash = (record["closure"].get("experiment") or {}).get(LOCK, "")
    stored = lock_hash and folder.store.object(lock_hash).exists()
    text = read_object(folder.store, lock_hash).decode("utf-8-sig") if stored else ""
    return _described(record, Lock.parse(text, LOCK), record["harness"].get("rev"))


def _experiment(project: Project, scale: str, options: list[str]) -> dict[str, SettingsJson]:
    runs = contracts.launch(project.folder, "plan", "--scale", scale, *options)
    committed = [
        run for name in COMMITTED_SCALES for run in read_results(project.folder, name) or []
    ]
    for outcome in committed:
        for planned in runs:
            if planned["id"] == outcome["id"] and not planned.get("final"):
                planned.update(state=outcome["state"], final=final_metrics(outcome))
    lock, rev = Lock.read(project.folder), project.pin.rev if project.pin else None
    return merged([_described(planned, lock, rev) for planned in runs])


def _described(run: Mapping[str, Any], lock: Lock, rev: str | None) -> dict[str, SettingsJson]:
    described = facts(run)
    described["settings"] = {"parameters": run.get("parameters"), **described["settings"]}
    described["packages"] |= lock.versions
    described["harness"]["harness commit"] = rev
    final = run.get("final", {})
    described["results"] = {
        "state": run["state"],
        **{name: value and round(value, 6) for name, value in final.items() if "loss" in name},
        "weights": run.get("weights_sha256"),
    }
    return described

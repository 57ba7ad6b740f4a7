"""Show just what differs between two runs or two experiments.

A side is a run's path, or an experiment followed, in the same quotes, by launcher options.

examples:
  pinfold diff exp75 'exp108 --variant deep'
  pinfold diff exp75 exp108 --scale laptop
  pinfold diff runs/ID runs/OTHER
"""

import argparse
import dataclasses
import shlex
import typing
from pathlib import Path

from pinfold.analysis.tables import table
from pinfold.cli.command import Result
from pinfold.cli.reproduce import find_run, with_store
from pinfold.project.ids.differences import differences, facts, merged, shown
from pinfold.project.locks.lock import Lock
from pinfold.project.project import LOCK, MANIFEST, Project
from pinfold.project.reproduce import contracts
from pinfold.project.reproduce.results import COMMITTED_SCALES, final_metrics, read_results
from pinfold.spec.errors import InputError
from pinfold.spec.node import Scale
from pinfold.store.documents import Document
from pinfold.store.objects import read_object
from pinfold.store.runs import RUN_ID


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A")
    parser.add_argument("b", metavar="B")
    scales = typing.get_args(Scale)
    parser.add_argument("--scale", choices=scales, help="of an experiment; default: full")


def run(options: argparse.Namespace) -> Result:
    sides = [_side(text, options.scale or "full") for text in (options.a, options.b)]
    found = differences(*sides)
    if any(one.section == "packages" and one.name != "lock" for one in found):
        found = [one for one in found if one.name != "lock"]
    names = (f"A: {options.a}", f"B: {options.b}")
    rows = [
        {
            " ": "" if index and found[index - 1].section == one.section else one.section,
            "  ": one.name,
            names[0]: shown(one.a),
            names[1]: shown(one.b),
        }
        for index, one in enumerate(found)
    ]
    data = {"a": options.a, "b": options.b, "differences": list(map(dataclasses.asdict, found))}
    return Result(table(rows, align_numbers=False) or "Nothing differs.", data)


def _side(text: str, scale: str) -> dict[str, Document]:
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


def _run(path: str) -> dict[str, Document]:
    folder = find_run(path)
    record = folder.record()
    lock_hash = (record["closure"].get("experiment") or {}).get(LOCK, "")
    stored = lock_hash and folder.store.object(lock_hash).exists()
    text = read_object(folder.store, lock_hash).decode("utf-8-sig") if stored else ""
    return _described(dict(record), Lock.parse(text, LOCK), record["harness"].get("rev"))


def _experiment(project: Project, scale: str, options: list[str]) -> dict[str, Document]:
    runs = contracts.launch(project.folder, "plan", "--scale", scale, *options)
    committed = [run for one in COMMITTED_SCALES for run in read_results(project.folder, one) or []]
    for outcome in committed:
        for planned in runs:
            if planned["id"] == outcome["id"] and not planned.get("final"):
                planned.update(state=outcome["state"], final=final_metrics(outcome))
    lock, rev = Lock.read(project.folder), project.pin.rev if project.pin else None
    return merged([_described(planned, lock, rev) for planned in runs])


def _described(run: Document, lock: Lock, rev: str | None) -> dict[str, Document]:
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

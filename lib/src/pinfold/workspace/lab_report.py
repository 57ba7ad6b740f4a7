"""The verb `report`, on the whole monorepo."""

import collections
import datetime
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import jinja2

from pinfold import analysis
from pinfold.analysis.tables import cell, short_path
from pinfold.backends.profiles import load_cluster
from pinfold.project.locks.lock import Lock
from pinfold.project.project import LOCK, discover
from pinfold.project.published.catalog import name_of, published_files, read_publication
from pinfold.project.reproduce.results import COMMITTED_SCALES, final_metrics, read_results
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.store.location import Location
from pinfold.store.records import Record, Row
from pinfold.store.runs import Status, Store
from pinfold.workspace.listing import ListedExperiment, best_run, describe_experiment
from pinfold.workspace.reporting import output_file
from pinfold.workspace.result import Result


class Use(TypedDict):
    experiment: str
    result: str
    is_current: bool
    """Whether the experiment's lock has the version that is published now."""


class SharedResult(TypedDict):
    name: str
    id: str
    kind: str
    final: Row
    users: list[Use]


class LabExperiment(TypedDict):
    name: str
    question: str
    result: str
    """The best of its committed results, at the largest scale that has any."""
    frozen: bool
    nodes: dict[str, int]
    """The number of its stored nodes in each state."""
    cpu_hours: float
    """The time that its jobs without an accelerator have taken, whatever their cores."""
    accelerator_hours: float
    publishes: list[str]
    uses: list[Use]
    packages: dict[str, str]
    """The pinned commit of each lab package."""
    problems: list[str]


@dataclass(frozen=True, kw_only=True, repr=False)
class LabReport(Result):
    output: str
    experiments: list[LabExperiment]
    published: list[SharedResult]


def report_lab(*, output: str | None = None, cluster: str | None = None) -> LabReport:
    """Write one offline page on every experiment, and on who uses whose results.

    States and costs come from each experiment's `runs/`, and from the store of any `cluster`.
    """
    if (file := output_file(output)).suffix.lower() != ".html":
        raise InputError("The lab's report is an .html page. For a table or a plot, give a store.")
    root, folders = discover(Path.cwd())
    on_cluster = collections.defaultdict(list)
    if url := cluster and load_cluster(cluster, root).store:
        Store.open(url).check_reachable()
        for status in _statuses(Store.open(url)):
            on_cluster[status.record and status.record.get("experiment")].append(status)
    experiments = {f.name: _describe(root, f, on_cluster[f.name]) for f in folders}
    published: dict[str, SharedResult] = {}
    for path in published_files(root):
        owner = experiments.get(path.parents[1].name)
        try:
            result = read_publication(path)
        except PinfoldError as error:
            if owner:
                owner["problems"].append(str(error))
            continue
        published[name_of(path)] = SharedResult(
            name=result["name"],
            id=result["id"],
            kind=result["kind"],
            final=result.get("final", {}),
            users=[],
        )
        if owner:
            owner["publishes"].append(result["name"])
    for folder in folders:
        _add_uses(experiments[folder.name], folder, published)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(analysis.__file__).parent), autoescape=True
    )
    page = templates.get_template("lab.html").render(
        title=root.name, experiments=experiments.values(), published=published.values(), cell=cell
    )
    Location.parse(file).write(page.encode(errors="replace"))
    return LabReport(
        output=str(file),
        experiments=list(experiments.values()),
        published=list(published.values()),
        text=f"Wrote {short_path(str(file))}.",
    )


def _describe(root: Path, folder: Path, elsewhere: list[Status]) -> LabExperiment:
    listed = describe_experiment(root, folder)
    statuses = [*_statuses(Store.open(str(folder / "runs"))), *elsewhere]
    cpu_hours, accelerator_hours = _hours(status.record for status in statuses if status.record)
    return LabExperiment(
        name=folder.name,
        question=str(listed.get("description") or ""),
        result="" if listed["problems"] else _result(listed, folder),
        frozen=listed.get("frozen", False),
        nodes=dict(collections.Counter(status.state for status in statuses)),
        cpu_hours=cpu_hours,
        accelerator_hours=accelerator_hours,
        publishes=[],
        uses=[],
        packages={},
        problems=listed["problems"],
    )


def _statuses(store: Store) -> list[Status]:
    return [folder.status() for folder in store.folders()]


def _result(listed: ListedExperiment, folder: Path) -> str:
    for scale in reversed(COMMITTED_SCALES):
        if run := best_run(listed, scale):
            return f"{run['name']}: eval/loss {run['final']['eval/loss']:.4f} ({scale} scale)"
        for outcome in reversed(read_results(folder, scale, with_scores=True) or []):
            final = outcome.get("scores") or final_metrics(outcome)
            if metric := next((name for name in final if "/" in name), None):
                return f"{outcome['name']}: {metric} {cell(final[metric])} ({scale} scale)"
    return ""


def _hours(records: Iterable[Record]) -> tuple[float, float]:
    """Return the hours of the attempts that have ended: without accelerators, and on each one."""
    cpu_hours = accelerator_hours = 0.0
    for attempt in (attempt for record in records for attempt in record["attempts"]):
        if "started" in attempt and "ended" in attempt:
            started, ended = map(
                datetime.datetime.fromisoformat, (attempt["started"], attempt["ended"])
            )
            hours, hardware = (ended - started).total_seconds() / 3600, attempt.get("hardware", {})
            if hardware.get("platform", "cpu") == "cpu":
                cpu_hours += hours
            else:
                accelerator_hours += hours * hardware.get("devices", 1)
    return cpu_hours, accelerator_hours


def _add_uses(experiment: LabExperiment, folder: Path, published: dict[str, SharedResult]) -> None:
    try:
        entries = Lock.read(folder).entries if (folder / LOCK).exists() else {}
    except InputError as error:
        experiment["problems"].append(str(error))
        return
    experiment["packages"] = {name: pin["rev"] for name, pin in entries.get("lab", {}).items()}
    for name, locked in entries.get("published", {}).items():
        is_current = name in published and published[name]["id"] == locked["id"]
        use = Use(experiment=experiment["name"], result=name, is_current=is_current)
        experiment["uses"].append(use)
        if name in published:
            published[name]["users"].append(use)

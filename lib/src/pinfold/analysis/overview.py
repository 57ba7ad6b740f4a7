"""Stored runs side by side: a row for each, with the settings in which they differ."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from pinfold.analysis.comparable import headline_metrics
from pinfold.analysis.scores import is_headline
from pinfold.analysis.tables import TableRow
from pinfold.project.ids.differences import facts, shown
from pinfold.spec.errors import InputError
from pinfold.store.location import READING_THREADS
from pinfold.store.metrics import SPEED
from pinfold.store.records import Row, SettingsJson
from pinfold.store.runs import NodeFolder, Status, Store
from pinfold.store.scores import Evaluation, ScoreIndex, evaluations_in

HEADLINE_METRICS = ("train/loss", "eval/loss", *headline_metrics(), SPEED)


@dataclass(frozen=True)
class Stored:
    folder: NodeFolder
    status: Status
    record: Mapping[str, Any]
    """The run's record, or an empty one if it cannot be read. The status then says why."""
    settings: SettingsJson
    """All that is in the id, by path. Data, the lock and the harness are there as short hashes."""
    scores: Row = field(default_factory=dict)
    """The scores that evaluations gave the run's final model."""
    measures: dict[str, str] = field(default_factory=dict)
    """What each metric in `scores` was measured on."""

    @property
    def name(self) -> str:
        return str(self.record.get("name") or self.folder.location.name)

    @property
    def speed(self) -> float | None:
        return self.folder.speed(self.status.record) if self.status.record else None


def read_runs(folders: Iterable[NodeFolder]) -> list[Stored]:
    """Read the runs that have started, in the order given."""
    with ThreadPoolExecutor(READING_THREADS) as pool:
        return [run for run in pool.map(_read, folders) if run.status.state != "planned"]


def with_evaluations(runs: Iterable[Stored], evaluations: Iterable[Evaluation]) -> list[Stored]:
    index = ScoreIndex(evaluations)
    return [
        replace(
            run, scores=index.final(run.folder, record), measures=index.measures(run.folder, record)
        )
        if (record := run.status.record)
        else run
        for run in runs
    ]


def read_store(url: str, may_be_empty: bool = False) -> list[Stored]:
    store = Store.open(url)
    store.check_reachable()
    if not (runs := read_runs(map(store.run, store.run_ids()))) and not may_be_empty:
        raise InputError(f"{store.location} holds no run. Give a store, such as runs/.")
    runs = with_evaluations(runs, evaluations_in(store))
    return sorted(runs, key=lambda run: (run.record.get("parameters") or 0, run.name))


def differing(runs: Sequence[Stored]) -> list[str]:
    known = [run.settings for run in runs if run.record]
    paths = dict.fromkeys(path for settings in known for path in settings)
    return [path for path in paths if len({repr(settings.get(path)) for settings in known}) > 1]


def overview(runs: Sequence[Stored]) -> list[TableRow]:
    paths = differing(runs)
    metrics = [name for name in HEADLINE_METRICS if any(name in run.status.metrics for run in runs)]
    scores = dict.fromkeys(
        name
        for run in runs
        for name in run.scores
        if f"{name}_stderr" in run.scores and is_headline(name, {})
    )
    # A score on other rows or settings gets a column of its own.
    columns: dict[tuple[str, str], str] = {}
    for name, run in itertools.product(scores, runs):
        if name in run.measures:
            before = sum(metric == name for metric, _ in columns)
            columns.setdefault(
                (name, run.measures[name]), f"{name} [{before + 1}]" if before else name
            )
    return [
        _head(run)
        | {name: run.status.metrics.get(name) for name in metrics}
        | ({SPEED: run.speed} if run.record and SPEED in metrics else {})
        | {
            title: run.scores[name] if run.measures.get(name) == measure else None
            for (name, measure), title in columns.items()
        }
        | {path: run.settings.get(path) for path in paths}
        for run in runs
    ]


def data_frame(runs: Sequence[Stored]) -> Any:
    import pandas

    sizes = ("experiment", "scale", "parameters", "steps")
    return pandas.DataFrame(
        {**_head(run), "path": str(run.folder.location)}
        | {name: run.record.get(name) for name in sizes}
        | run.settings
        | run.status.metrics
        | run.scores
        | {f"{name}_measure": measure for name, measure in run.measures.items()}
        | {"tokens_per_second": run.speed}
        for run in runs
    )


def _head(run: Stored) -> TableRow:
    status = run.status
    return {
        "name": run.name,
        "id": run.folder.location.name,
        "state": status.state,
        "step": status.step,
    }


def _read(folder: NodeFolder) -> Stored:
    status = folder.status()
    if not status.record:
        return Stored(folder, status, {}, {})
    inputs = {f"inputs.{name}": shown(value) for name, value in status.record["inputs"].items()}
    return Stored(folder, status, status.record, facts(status.record)["settings"] | inputs)

"""What an evaluation has stored: `scores.json`, and a file of rows for each of its sets."""

import functools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Required, TypedDict, cast

from pinfold.store.documents import damaged, digest, read_document
from pinfold.store.outputs import is_built
from pinfold.store.records import Record, Row
from pinfold.store.runs import NodeFolder, Store

SCORES = "scores.json"
ScoredRow = dict[str, Any]
"""A line of a set's file: the `row` number, its `scores`, and details that depend on the set."""


class Metric(TypedDict, total=False):
    """A metric's value on one set, or its mean over a group of sets."""

    value: Required[float | None]
    stderr: Required[float | None]
    count: Required[int]
    is_mean: Required[bool]
    """Whether the value is a mean over rows, so that two models can be paired by row."""
    weight: str | None
    """The field of a row that weighs it in the mean."""
    is_part: bool
    """Whether the metric is of one task within a benchmark's group."""
    over: str
    """A hash of the rows or tokens that were scored. `measure` replaces it in `scores.json`."""
    measure: str
    """A hash of what was measured. Only values that share it can be compared."""
    split: str
    column: str
    """The metric's name within a row's `scores`."""


class SetSummary(TypedDict):
    count: int
    notes: dict[str, int]
    """The number of rows that each note applies to."""


class Scores(TypedDict):
    """The content of `scores.json`."""

    sets: dict[str, SetSummary]
    metrics: dict[str, Metric]


def rows_file(split: str) -> str:
    return f"rows/{split.replace('.', '/')}.jsonl"


def model_key(run: Record, weights_sha256: str) -> str:
    """Return a hash that identifies a run's model with these weights.

    The weights' own hash may be of an adapter alone, and says nothing of how they are used.
    """
    spec, inputs = run["spec"], run["inputs"]
    start = inputs.get("weights") or spec["train"]["seed"]
    shape = {name: value for name, value in spec["model"].items() if name != "weights"}
    return digest([weights_sha256, start, shape, inputs.get("tokenizer")])


def flat_metrics(scores: Scores) -> Row:
    """Return the scores as a record's `final` has them.

    A metric gets a count of its own only where that differs from its set's count.
    """
    sets, flat = scores["sets"], Row()
    for name, metric in scores["metrics"].items():
        flat |= {name: metric["value"], f"{name}_stderr": metric["stderr"]}
        its_set = sets.get(metric.get("split", ""))
        if not its_set or metric["count"] != its_set["count"]:
            flat[f"{name}_count"] = metric["count"]
    return flat | {f"eval/{s.replace('.', '/')}/count": entry["count"] for s, entry in sets.items()}


@dataclass(frozen=True)
class Evaluation:
    """An evaluation that has finished, with all its files intact."""

    folder: NodeFolder
    record: Record
    name: str
    """The name of the model that was scored."""
    superseded: frozenset[str] = frozenset()
    """The sets that another evaluation has since scored on the same model. They are not shown."""

    @classmethod
    def read(cls, folder: NodeFolder, name: str | None = None) -> "Evaluation | None":
        record = folder.status().record
        if not record or "scored" not in record or not is_built(folder, record):
            return None
        return cls(folder, record, name or record["scored"]["name"])

    @property
    def model(self) -> str:
        """A hash that identifies the scored model by its content."""
        return self.record["scored"].get("key") or self.record["inputs"]["model"]

    @property
    def metrics(self) -> dict[str, Metric]:
        metrics = self._scores["metrics"].items()
        return {name: metric for name, metric in metrics if not self._is_superseded(name, metric)}

    @property
    def sets(self) -> dict[str, SetSummary]:
        return {
            split: entry
            for split, entry in self._scores["sets"].items()
            if split not in self.superseded
        }

    @property
    def most_rows(self) -> float:
        """The most rows that the evaluation was to score, from the start of each set."""
        return self.record["spec"].get("rows") or math.inf

    def _is_superseded(self, name: str, metric: Metric) -> bool:
        """Return whether a metric's set is superseded or, for a group's mean, any member's set."""
        group = name.removeprefix("eval/").rpartition("/")[0].replace("/", ".", 1) + "/"
        metric_split = metric.get("split")
        return any(
            split == metric_split or (not metric_split and split.startswith(group))
            for split in self.superseded
        )

    def rows(self, split: str) -> list[ScoredRow]:
        return list(map(json.loads, (self.folder.output / rows_file(split)).read().splitlines()))

    @functools.cached_property
    def _scores(self) -> Scores:
        file = self.folder.output / SCORES
        if (scores := read_document(file, ["sets", "metrics"])) is None:
            raise damaged(file, "it is missing")
        return cast(Scores, scores)


def without_superseded(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Leave out each set whose score a later one of these evaluations replaces."""
    current: dict[tuple[str, str], list[Evaluation]] = {}
    for new in evaluations:
        for split in new.sets:
            earlier = current.get((new.model, split), [])
            current[new.model, split] = [e for e in earlier if not _replaces(new, e, split)] + [new]
    kept = []
    by_id = {evaluation.record["id"]: evaluation for evaluation in evaluations}
    for node_id, evaluation in by_id.items():
        lost = {
            split
            for split in evaluation.sets
            if all(other.record["id"] != node_id for other in current[evaluation.model, split])
        }
        if len(lost) < len(evaluation.sets):
            kept.append(
                replace(evaluation, superseded=evaluation.superseded | lost) if lost else evaluation
            )
    return kept


def _replaces(later: Evaluation, earlier: Evaluation, split: str) -> bool:
    """Return whether `later` is a new form of the same node, or measures the same thing again.

    A set that is scored whole, and the first rows of the same files, do not replace each other.
    """
    pair = (later, earlier)
    measures = [evaluation.record["sets"][split]["measure"] for evaluation in pair]
    nodes = [
        (evaluation.record.get("experiment"), evaluation.record["name"]) for evaluation in pair
    ]
    files = [
        {k: v for k, v in evaluation.record["inputs"].items() if f"{k}.".startswith(f"{split}.")}
        for evaluation in pair
    ]
    is_thinned = later.most_rows != earlier.most_rows and files[0] == files[1]
    return measures[0] == measures[1] or (nodes[0] == nodes[1] and not is_thinned)


class ScoreIndex:
    """An index of evaluations by model, so that runs with identical weights share their scores."""

    def __init__(self, evaluations: Iterable[Evaluation]) -> None:
        self._by_model: dict[str, list[Evaluation]] = {}
        # Those that scored the most rows come last, so their value of a metric wins.
        for evaluation in sorted(without_superseded(list(evaluations)), key=lambda e: e.most_rows):
            self._by_model.setdefault(evaluation.model, []).append(evaluation)

    def of(self, folder: NodeFolder, record: Record, step: int | None = None) -> list[Evaluation]:
        """Return the evaluations of a run's weights at a step, by default its last."""
        if not self._by_model:
            return []
        hashes = {export["step"]: export["weights_sha256"] for export in record["exports"].values()}
        step = record["steps"] if step is None else step
        if step not in hashes and step in folder.checkpoints.steps():
            hashes[step] = folder.checkpoints.weights_sha256(step)
        return self._by_model.get(model_key(record, hashes.get(step, "")), [])

    def final(self, folder: NodeFolder, record: Record, step: int | None = None) -> Row:
        all_scores = (
            Scores(sets=evaluation.sets, metrics=evaluation.metrics)
            for evaluation in self.of(folder, record, step)
        )
        return {
            name: value for scores in all_scores for name, value in flat_metrics(scores).items()
        }

    def measures(
        self, folder: NodeFolder, record: Record, step: int | None = None
    ) -> dict[str, str]:
        evaluations = self.of(folder, record, step)
        return {
            name: metric["measure"]
            for evaluation in evaluations
            for name, metric in evaluation.metrics.items()
        }


def evaluations_in(store: Store) -> list[Evaluation]:
    """Return a store's finished evaluations, in the order in which they ended."""
    evaluations = (
        Evaluation.read(store.artifacts.run(run_id)) for run_id in store.artifacts.run_ids()
    )
    return sorted(
        filter(None, evaluations), key=lambda e: e.record["attempts"][-1].get("ended", "")
    )

"""What an evaluation has stored: `scores.json`, and a file of rows for each of its sets."""

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pinfold.store.documents import Document, damaged, digest, read_document
from pinfold.store.outputs import is_built
from pinfold.store.records import Record
from pinfold.store.runs import NodeFolder, Store

SCORES = "scores.json"


def rows_file(split: str) -> str:
    return f"rows/{split.replace('.', '/')}.jsonl"


def model_key(run: Record, weights_sha256: str) -> str:
    """A hash of weights may be of an adapter alone, and says nothing of how they are used."""
    spec, inputs = run["spec"], run["inputs"]
    start = inputs.get("weights") or spec["train"]["seed"]
    shape = {name: value for name, value in spec["model"].items() if name != "weights"}
    return digest([weights_sha256, start, shape, inputs.get("tokenizer")])


def flat_metrics(scores: Mapping[str, Any]) -> dict[str, float | None]:
    """As a record's `final` has them. A metric has a count of its own where its set's is not it."""
    sets, flat = scores["sets"], dict[str, float | None]()
    for name, one in scores["metrics"].items():
        flat |= {name: one["value"], f"{name}_stderr": one["stderr"]}
        if one["count"] != sets.get(one.get("split"), {}).get("count"):
            flat[f"{name}_count"] = one["count"]
    return flat | {f"eval/{s.replace('.', '/')}/count": one["count"] for s, one in sets.items()}


@dataclass(frozen=True)
class Evaluation:
    """One that has finished, with all its files intact."""

    folder: NodeFolder
    record: Record
    name: str
    """Of its model."""
    superseded: frozenset[str] = frozenset()
    """Its sets that another evaluation has since scored on the same model. They are not shown."""

    @classmethod
    def read(cls, folder: NodeFolder, name: str | None = None) -> "Evaluation | None":
        record = folder.status().record
        if not record or "scored" not in record or not is_built(folder, record):
            return None
        return cls(folder, record, name or record["scored"]["name"])

    @property
    def model(self) -> str:
        """Names its content."""
        return self.record["scored"].get("key") or self.record["inputs"]["model"]

    @property
    def metrics(self) -> dict[str, Document]:
        metrics = self._scores["metrics"].items()
        return {name: one for name, one in metrics if not self._is_superseded(name, one)}

    @property
    def sets(self) -> dict[str, Document]:
        return {
            split: one
            for split, one in self._scores["sets"].items()
            if split not in self.superseded
        }

    @property
    def most_rows(self) -> float:
        """How many of each set's first rows it was to score."""
        return self.record["spec"].get("rows") or math.inf

    def _is_superseded(self, name: str, metric: Document) -> bool:
        """A group's mean has no set of its own, and goes with any of its members."""
        group = name.removeprefix("eval/").rpartition("/")[0].replace("/", ".", 1) + "/"
        own = metric.get("split")
        return any(
            split == own or (not own and split.startswith(group)) for split in self.superseded
        )

    def rows(self, split: str) -> list[Document]:
        return list(map(json.loads, (self.folder.output / rows_file(split)).read().splitlines()))

    @functools.cached_property
    def _scores(self) -> Document:
        file = self.folder.output / SCORES
        if (scores := read_document(file, ["sets", "metrics"])) is None:
            raise damaged(file, "it is missing")
        return scores


def without_superseded(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Leave out each set whose score a later one of these evaluations replaces."""
    current: dict[tuple[str, str], list[Evaluation]] = {}
    for one in evaluations:
        for split in one.sets:
            earlier = current.get((one.model, split), [])
            current[one.model, split] = [e for e in earlier if not _replaces(one, e, split)] + [one]
    kept = []
    for node_id, one in {one.record["id"]: one for one in evaluations}.items():
        lost = {
            split
            for split in one.sets
            if all(other.record["id"] != node_id for other in current[one.model, split])
        }
        if len(lost) < len(one.sets):
            kept.append(replace(one, superseded=one.superseded | lost) if lost else one)
    return kept


def _replaces(later: Evaluation, earlier: Evaluation, split: str) -> bool:
    """Whether it is a new form of the same node, or measures the same thing again.

    A set that is scored whole, and the first rows of the same files, do not replace each other.
    """
    pair = (later, earlier)
    measures = [one.record["sets"][split]["measure"] for one in pair]
    nodes = [(one.record.get("experiment"), one.record["name"]) for one in pair]
    files = [
        {k: v for k, v in one.record["inputs"].items() if f"{k}.".startswith(f"{split}.")}
        for one in pair
    ]
    is_thinned = later.most_rows != earlier.most_rows and files[0] == files[1]
    return measures[0] == measures[1] or (nodes[0] == nodes[1] and not is_thinned)


class ScoreIndex:
    """Finds a run's evaluations by its weights, so also those of a run that came out the same."""

    def __init__(self, evaluations: Iterable[Evaluation]) -> None:
        self._by_model: dict[str, list[Evaluation]] = {}
        # The fullest come last, and so have the last word on a metric.
        for one in sorted(without_superseded(list(evaluations)), key=lambda one: one.most_rows):
            self._by_model.setdefault(one.model, []).append(one)

    def of(self, folder: NodeFolder, record: Record, step: int | None = None) -> list[Evaluation]:
        """At a step; by default, at its end."""
        if not self._by_model:
            return []
        known = {one["step"]: one["weights_sha256"] for one in record["exports"].values()}
        step = record["steps"] if step is None else step
        if step not in known and step in folder.checkpoints.steps():
            known[step] = folder.checkpoints.weights_sha256(step)
        return self._by_model.get(model_key(record, known.get(step, "")), [])

    def final(self, folder: NodeFolder, record: Record, step: int | None = None) -> Document:
        found = (
            {"sets": one.sets, "metrics": one.metrics} for one in self.of(folder, record, step)
        )
        return {name: value for scores in found for name, value in flat_metrics(scores).items()}

    def measures(self, folder: NodeFolder, record: Record, step: int | None = None) -> Document:
        found = self.of(folder, record, step)
        return {name: metric["measure"] for one in found for name, metric in one.metrics.items()}


def evaluations_in(store: Store) -> list[Evaluation]:
    """In the order in which they ended."""
    found = (Evaluation.read(store.artifacts.run(one)) for one in store.artifacts.run_ids())
    return sorted(filter(None, found), key=lambda one: one.record["attempts"][-1].get("ended", ""))

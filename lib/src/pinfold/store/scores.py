"""What an evaluation has stored: `scores.json`, and a file of rows for each of its sets."""

import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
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
        return dict(self._scores["metrics"])

    @property
    def sets(self) -> dict[str, Document]:
        return dict(self._scores["sets"])

    def rows(self, split: str) -> list[Document]:
        return list(map(json.loads, (self.folder.output / rows_file(split)).read().splitlines()))

    @functools.cached_property
    def _scores(self) -> Document:
        file = self.folder.output / SCORES
        if (scores := read_document(file, ["sets", "metrics"])) is None:
            raise damaged(file, "it is missing")
        return scores


class ScoreIndex:
    """Finds a run's evaluations by its weights, so also those of a run that came out the same."""

    def __init__(self, evaluations: Iterable[Evaluation]) -> None:
        self._by_model: dict[str, list[Evaluation]] = {}
        for one in evaluations:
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
        found = self._fullest(folder, record, step)
        return {name: value for one in found for name, value in flat_metrics(one).items()}

    def measures(self, folder: NodeFolder, record: Record, step: int | None = None) -> Document:
        found = self._fullest(folder, record, step)
        return {name: metric["measure"] for one in found for name, metric in one["metrics"].items()}

    def _fullest(self, folder: NodeFolder, record: Record, step: int | None) -> list[Document]:
        """Each metric's scores. Of two, the one with more rows counts, and then the later."""
        found: dict[str, Document] = {}
        for one in self.of(folder, record, step):
            for name, metric in one.metrics.items():
                if name not in found or metric["count"] >= found[name]["metrics"][name]["count"]:
                    sets = {k: v for k, v in one.sets.items() if k == metric.get("split")}
                    found[name] = {"sets": sets, "metrics": {name: metric}}
        return list(found.values())


def evaluations_in(store: Store) -> list[Evaluation]:
    """In the order in which they ended."""
    found = (Evaluation.read(store.artifacts.run(one)) for one in store.artifacts.run_ids())
    return sorted(filter(None, found), key=lambda one: one.record["attempts"][-1].get("ended", ""))

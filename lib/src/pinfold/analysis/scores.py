"""Models side by side: each one's scores, and how it differs from another on the same rows."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from pinfold.analysis.estimates import difference, share_interval
from pinfold.analysis.tables import printable, table
from pinfold.spec.errors import InputError, list_choices
from pinfold.store.scores import Evaluation, Metric, ScoredRow

_HEADLINES = {
    "texts": ("loss", "bits_per_byte"),
    "pairs": ("accuracy", "margin"),
    "tasks": ("accuracy",),
}
"""The headline metrics of each kind of set. For other kinds, every metric is a headline."""
_OVER_SAMPLES = re.compile(r"eval/answers/.+/(pass_at_\d+|majority_accuracy)")
WHAT_VARIES = (
    "± is a standard error. It and each interval cover only the choice of rows, and not how "
    "training varies from seed to seed."
)


class ModelScore(TypedDict):
    """A model's value of one metric."""

    model: str
    metric: str
    value: float | None
    stderr: float | None
    interval: tuple[float, float] | None
    """The 95% interval of a pass@k or a majority vote."""
    count: int
    measure: str
    """A hash of what was measured. Only scores that share it can be compared."""
    is_headline: bool
    varies: Literal["rows"]
    """What the standard error covers."""


class Comparison(TypedDict):
    """A model's score minus that of the model `against`, on the rows that both have."""

    model: str
    against: str
    metric: str
    measure: str
    difference: float
    stderr: float | None
    interval: tuple[float, float] | None
    """The 95% interval, or None if there are too few rows."""
    varies: Literal["rows"]
    count: int


@dataclass
class ScoredModel:
    """A model, with all its evaluations."""

    name: str
    evaluations: list[Evaluation] = field(default_factory=list)

    @functools.cached_property
    def metrics(self) -> dict[tuple[str, str], tuple[Evaluation, Metric]]:
        """The metrics by name and measure, each from the latest evaluation that has it."""
        return {
            (name, metric["measure"]): (evaluation, metric)
            for evaluation in self.evaluations
            for name, metric in evaluation.metrics.items()
        }

    @property
    def sets(self) -> list[tuple[Evaluation, str]]:
        return [(evaluation, split) for evaluation in self.evaluations for split in evaluation.sets]

    @property
    def digests(self) -> set[str]:
        """The hashes by which a run may name this model as its starting point."""
        headers = [evaluation.record["scored"] for evaluation in self.evaluations]
        return {d for h in headers for d in (h["weights_sha256"], h.get("files_sha256")) if d}


def by_model(evaluations: Iterable[Evaluation]) -> list[ScoredModel]:
    models: dict[str, ScoredModel] = {}
    for evaluation in evaluations:
        models.setdefault(evaluation.model, ScoredModel(evaluation.name)).evaluations.append(
            evaluation
        )
    names = [model.name for model in models.values()]
    for digest, model in models.items():
        # The id of its run, if it has one, is what the table of runs shows.
        need = model.evaluations[0].record.get("needs", {}).get("model")
        if names.count(model.name) > 1:
            model.name += f" ({(need['id'] if need else digest)[:6]})"
    return list(models.values())


def describe_scores(models: Sequence[ScoredModel]) -> list[ModelScore]:
    return [
        ModelScore(
            model=model.name,
            metric=name,
            value=metric["value"],
            stderr=metric["stderr"],
            interval=_interval(name, metric),
            count=metric["count"],
            measure=metric["measure"],
            is_headline=is_headline(name, metric),
            varies="rows",
        )
        for model in models
        for (name, _), (_, metric) in model.metrics.items()
    ]


def _interval(name: str, metric: Metric) -> tuple[float, float] | None:
    if metric["value"] is None or not _OVER_SAMPLES.fullmatch(name):
        return None
    return share_interval(metric["value"], metric["count"]) if 0 <= metric["value"] <= 1 else None


def is_headline(name: str, metric: Mapping[str, object]) -> bool:
    """Return whether a metric is shown by default, unlike the many tasks of a benchmark group."""
    kind, last = name.split("/")[1], name.rpartition("/")[2]
    return last in _HEADLINES.get(kind, (last,)) and not metric.get("is_part")


def compare_all(models: Sequence[ScoredModel], baseline: str | None = None) -> list[Comparison]:
    """Compare each model with `baseline`, or else the model it was trained from, or the first."""
    named = {model.name: model for model in models}
    if baseline is not None and baseline not in named:
        raise InputError(f"{baseline} is none of these models. {list_choices(baseline, named)}")
    comparisons: list[Comparison] = []
    for model in models:
        origins = {
            o
            for evaluation in model.evaluations
            for o in evaluation.record["scored"]["started_from"]
        }
        parent = next((other for other in models if other.digests & origins), None)
        is_origin = any(_descends(other, model) for other in models)
        other = named[baseline] if baseline else parent or (model if is_origin else models[0])
        comparisons += compare(model, other) if other is not model else ()
    return comparisons


def _descends(model: ScoredModel, parent: ScoredModel) -> bool:
    return any(
        parent.digests & set(evaluation.record["scored"]["started_from"])
        for evaluation in model.evaluations
    )


def compare(model: ScoredModel, other: ScoredModel) -> Iterator[Comparison]:
    """Yield the paired difference in every metric that is a mean over the same rows for both."""
    rows: dict[tuple[str, str], list[ScoredRow]] = {}

    def column(evaluation: Evaluation, metric: Metric) -> dict[object, tuple[float, float]]:
        if (key := (evaluation.record["id"], metric["split"])) not in rows:
            rows[key] = evaluation.rows(metric["split"])
        return _column(rows[key], metric)

    for name, measure in filter(other.metrics.__contains__, model.metrics):
        sides = [scored.metrics[name, measure] for scored in (model, other)]
        if not all(metric["is_mean"] for _, metric in sides):
            continue
        first, second = (column(*side) for side in sides)
        if shared := [row for row in first if row in second]:
            estimate = difference([first[row] for row in shared], [second[row] for row in shared])
            yield {
                "model": model.name,
                "against": other.name,
                "metric": name,
                "measure": measure,
                "difference": estimate.value,
                "stderr": estimate.stderr,
                "interval": estimate.interval,
                "varies": "rows",
                "count": estimate.count,
            }


def _column(rows: Sequence[ScoredRow], metric: Metric) -> dict[object, tuple[float, float]]:
    name, weight = metric["column"], metric.get("weight")
    return {
        r["row"]: (r["scores"][name], r.get(weight or "", 1)) for r in rows if name in r["scores"]
    }


def scores_text(models: Sequence[ScoredModel], comparisons: Sequence[Comparison] = ()) -> str:
    paired = {(pair["metric"], pair["measure"], pair["model"]): pair for pair in comparisons}
    scores = [score for score in describe_scores(models) if score["is_headline"]]
    rows = []
    for metric in dict.fromkeys(score["metric"] for score in scores):
        of_metric = [score for score in scores if score["metric"] == metric]
        measures = list(dict.fromkeys(score["measure"] for score in of_metric))
        for number, score in enumerate(of_metric):
            pair = paired.get((metric, score["measure"], score["model"]))
            version = f" [{measures.index(score['measure']) + 1}]" if len(measures) > 1 else ""
            rows.append(
                {
                    "metric": "" if number else metric.removeprefix("eval/"),
                    "model": score["model"] + version,
                    "score": with_error(score) + _range_text(score),
                    "rows": f"{score['count']:,}",
                    "against": pair["against"] if pair else "",
                    "difference": f"{pair['difference']:+.4f}" if pair else "",
                    "95% interval over rows": interval_text(pair) if pair else "",
                }
            )
    legend = [WHAT_VARIES + (" Differences are paired by row." if comparisons else "")]
    if any(score["interval"] for score in scores):
        legend.append("The range after a score is its 95% interval, by Wilson's method.")
    if any(row["model"].endswith("]") for row in rows):
        legend.append("Scores with other numbers in [ ] are of other rows, settings or tokens.")
    return "\n".join([table(rows), *legend, *notes_on(models)] if rows else notes_on(models))


def notes_on(models: Sequence[ScoredModel]) -> list[str]:
    counts: dict[str, dict[str, int]] = {}
    for model in models:
        for evaluation, split in model.sets:
            for note, count in evaluation.sets[split]["notes"].items():
                counts.setdefault(f"{split}: {note}", {})[model.name] = count
    return [
        printable(f"{note} ({', '.join(f'{name}: {n:,}' for name, n in per_model.items())}).")
        for note, per_model in counts.items()
    ]


def with_error(score: ModelScore) -> str:
    if score["value"] is None:
        return ""
    return f"{score['value']:.4f}" + (
        "" if score["stderr"] is None else f" ± {score['stderr']:.4f}"
    )


def _range_text(score: ModelScore) -> str:
    return " ({:.4f} to {:.4f})".format(*score["interval"]) if score["interval"] else ""


def interval_text(pair: Comparison) -> str:
    return "{:+.4f} to {:+.4f}".format(*pair["interval"]) if pair["interval"] else ""


def score_matrix(models: Sequence[ScoredModel]) -> list[dict[str, str]]:
    """Return a row for each model. A metric on other rows or settings gets its own column."""
    scores = [score for score in describe_scores(models) if score["is_headline"]]
    columns: dict[tuple[str, str], str] = {}
    for score in scores:
        before = sum(metric == score["metric"] for metric, _ in columns)
        title = score["metric"].removeprefix("eval/") + (f" [{before + 1}]" if before else "")
        columns.setdefault((score["metric"], score["measure"]), title)
    cells = {
        (score["model"], columns[score["metric"], score["measure"]]): score for score in scores
    }
    return [
        {"model": model.name}
        | {
            t: with_error(cells[model.name, t]) if (model.name, t) in cells else ""
            for t in columns.values()
        }
        for model in models
        if columns
    ]

"""The verb `compare`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.analysis import ladders, scores
from pinfold.analysis.evaluations import require_comparable, require_one_ladder
from pinfold.analysis.ladders import PairedPoint, comparison_text
from pinfold.analysis.scores import Comparison, ModelScore
from pinfold.spec.errors import InputError
from pinfold.spec.paths import is_url
from pinfold.store.runs import ARTIFACTS, RUN_ID, Store
from pinfold.store.scores import Evaluation
from pinfold.workspace.fitting import store_rows
from pinfold.workspace.result import Result


@dataclass(frozen=True, kw_only=True, repr=False)
class LadderComparison(Result):
    metric: str
    points: list[PairedPoint]
    """A comparison for each rung and period that both ladders have finished."""


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelComparison(Result):
    scores: list[ModelScore]
    comparisons: list[Comparison]


def compare(
    baseline: str,
    idea: str,
    *,
    store: str = "runs",
    where: Sequence[str] = (),
    metric: str = "loss",
) -> LadderComparison | ModelComparison:
    """Compare two ladders rung by rung, or two evaluations row by row."""
    from pinfold.analysis.scaling.rows import select  # Imported late: it loads NumPy.

    evaluations = [_evaluation(side, store) for side in (baseline, idea)]
    if any(evaluations):
        return _compare_models(list(filter(None, evaluations)))
    sides = []
    for side in (baseline, idea):
        is_store = is_url(side) or "/" in side or Path(side).is_dir()
        url, conditions = (side, []) if is_store else (store, [f"ladder={side}"])
        if not (rows := store_rows(url)):
            raise InputError(f"{url} is not a store. Give a folder of runs, such as runs/.")
        sides.append(select(rows, [*where, *conditions]))
        require_one_ladder(sides[-1], "{column}={value}, by name or in --where")
    metric = "loss" if metric == "eval/loss" else metric
    require_comparable([*sides[0], *sides[1]], metric)
    points = ladders.compare(sides[0], sides[1], metric)
    return LadderComparison(metric=metric, points=points, text=comparison_text(points, metric))


def _evaluation(side: str, store: str) -> Evaluation | None:
    path = side.rstrip("/").removesuffix("/out")
    if not (re.fullmatch(f"((.*/)?{ARTIFACTS}/)?{RUN_ID.pattern}", path)):
        return None
    if not (evaluation := Evaluation.read(Store.open(store).find(path))):
        raise InputError(f"{side} is no finished evaluation. `launch.py evaluate` lists their ids.")
    return evaluation


def _compare_models(evaluations: list[Evaluation]) -> ModelComparison:
    models = scores.by_model(evaluations)
    if len(models) < 2:
        raise InputError("Give two evaluations, of two models.")
    if not (comparisons := list(scores.compare(models[1], models[0]))):
        raise InputError(
            "These evaluations share no set with the same name, rows and settings. ModelScore both "
            "models on one, with `launch.py evaluate`."
        )
    text = scores.scores_text(models, comparisons)
    return ModelComparison(
        scores=scores.describe_scores(models), comparisons=comparisons, text=text
    )

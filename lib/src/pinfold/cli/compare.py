"""Compare two ladders rung by rung, or two evaluations row by row.

A ladder is its name in the store, with the suffix that it was launched with, or a store that holds
one ladder; they are compared at the end of each period that both have finished. An evaluation is
its id or its path.

examples:
  pinfold compare olmo3 olmo3-idea
  pinfold compare experiments/exp494/runs experiments/exp901/runs --where scale=laptop
  pinfold compare runs/artifacts/ID runs/artifacts/ID
"""

import argparse
import re
from pathlib import Path

from pinfold.analysis import scores
from pinfold.analysis.evaluations import require_comparable, require_one_ladder
from pinfold.analysis.ladders import compare, comparison_text
from pinfold.cli.command import Result
from pinfold.cli.fit import store_rows
from pinfold.spec.errors import InputError
from pinfold.spec.paths import is_url
from pinfold.store.runs import ARTIFACTS, RUN_ID, Store
from pinfold.store.scores import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("baseline", metavar="BASELINE")
    add("idea", metavar="IDEA")
    add("--store", default="runs", metavar="URL", help="where names are looked up; default: runs")
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="as in `fit`")
    add("--metric", default="loss", metavar="NAME", help="such as eval/texts/wiki/loss")


def run(options: argparse.Namespace) -> Result:
    from pinfold.analysis.scaling.rows import select

    evaluations = [_evaluation(side, options.store) for side in (options.baseline, options.idea)]
    if any(evaluations):
        return _compare_models(list(filter(None, evaluations)))
    sides = []
    for side in (options.baseline, options.idea):
        is_store = is_url(side) or "/" in side or Path(side).is_dir()
        store, named = (side, []) if is_store else (options.store, [f"ladder={side}"])
        if not (rows := store_rows(store)):
            raise InputError(f"{store} is not a store. Give a folder of runs, such as runs/.")
        sides.append(select(rows, [*options.where, *named]))
        require_one_ladder(sides[-1], "{column}={value}, by name or in --where")
    metric = "loss" if options.metric == "eval/loss" else options.metric
    require_comparable([*sides[0], *sides[1]], metric)
    found = compare(sides[0], sides[1], metric)
    return Result(comparison_text(found, metric), {"metric": metric, "points": found})


def _evaluation(side: str, store: str) -> Evaluation | None:
    path = side.rstrip("/").removesuffix("/out")
    if not (re.fullmatch(f"((.*/)?{ARTIFACTS}/)?{RUN_ID.pattern}", path)):
        return None
    if not (found := Evaluation.read(Store.open(store).find(path))):
        raise InputError(f"{side} is no finished evaluation. `launch.py evaluate` lists their ids.")
    return found


def _compare_models(evaluations: list[Evaluation]) -> Result:
    models = scores.by_model(evaluations)
    if len(models) < 2:
        raise InputError("Give two evaluations, of two models.")
    if not (found := list(scores.compare(models[1], models[0]))):
        raise InputError(
            "These evaluations share no set with the same name, rows and settings. Score both "
            "models on one, with `launch.py evaluate`."
        )
    data = {"scores": scores.describe_scores(models), "comparisons": found}
    return Result(scores.scores_text(models, found), data)

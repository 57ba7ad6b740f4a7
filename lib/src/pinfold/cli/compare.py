"""Compare two ladders rung by rung, at the end of each period that both have finished.

A side is a ladder's name in the store, with the suffix that it was launched with, or a store that
holds one ladder.

examples:
  pinfold compare olmo3 olmo3-idea
  pinfold compare experiments/exp494/runs experiments/exp901/runs --where scale=laptop
"""

import argparse
from pathlib import Path

from pinfold.analysis.ladders import compare, comparison_text
from pinfold.cli.command import Result
from pinfold.cli.fit import require_comparable, require_one_ladder, store_rows
from pinfold.spec.data import is_url
from pinfold.spec.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("baseline", metavar="BASELINE")
    add("idea", metavar="IDEA")
    add("--store", default="runs", metavar="URL", help="where names are looked up; default: runs")
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="as in `fit`")
    add("--metric", default="loss", metavar="NAME", help="such as eval/texts/wiki/loss")


def run(options: argparse.Namespace) -> Result:
    from pinfold.analysis.scaling.rows import select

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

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

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("baseline", metavar="BASELINE")
    add("idea", metavar="IDEA")
    add("--store", default="runs", metavar="URL", help="where names are looked up; default: runs")
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="as in `fit`")
    add("--metric", default="loss", metavar="NAME", help="such as eval/texts/wiki/loss")


def run(options: argparse.Namespace) -> Result:
    return Workspace.compare(
        options.baseline,
        options.idea,
        store=options.store,
        where=options.where,
        metric=options.metric,
    )

"""Fit loss = E + A / N^alpha + B / D^beta to a store's runs, or to a CSV file.

A store gives a point wherever a run's schedule has decayed, with N its non-embedding parameters.
A CSV file needs the columns params, tokens and loss.

examples:
  pinfold fit experiments/exp494/runs --predict 1M --budget 1e15 --plot fit.png
  pinfold fit runs.csv --loss c4_val_loss --where dataset=rpj --where 'params<1B'
"""

import argparse

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="STORE|CSV")
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="or != < <= > >=")
    for name in ("params", "tokens", "loss"):
        add(f"--{name}", default=name, metavar="COLUMN", help=f"default: {name}")
    add("--predict", metavar="SIZE[:TOKENS]", help="default: ten times the largest, 20 tokens each")
    add("--budget", metavar="FLOPS", help="to split; default: ten times the largest point's")
    add("--plot", metavar="FILE", help="draw the points and the law: .png, .svg or .pdf")


def run(options: argparse.Namespace) -> Result:
    columns = {name: getattr(options, name) for name in ("params", "tokens", "loss")}
    return Workspace.fit(
        options.source,
        where=options.where,
        predict=options.predict,
        budget=options.budget,
        plot=options.plot,
        **columns,
    )

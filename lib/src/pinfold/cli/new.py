"""Make a pinned, locked experiment that trains at once.

In the monorepo it pins the current lib/. Elsewhere it pins the wheel or the git commit that this
pinfold was installed from.

examples:
  pinfold new experiments/exp900
  pinfold new experiments/exp901 --from exp108
  pinfold new experiments/exp902 --engine torch
"""

import argparse
from pathlib import Path

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--from", dest="original", metavar="EXP", help="copy this experiment")
    start.add_argument(
        "--engine",
        type=str.lower,
        choices=("levanter", "torch"),
        help="torch trains any Hugging Face model; default: levanter",
    )


def run(options: argparse.Namespace) -> Result:
    return Workspace.new(
        options.folder, original=options.original, engine=options.engine or "levanter"
    )

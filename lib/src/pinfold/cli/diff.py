"""Show just what differs between two runs or two experiments.

A side is a run's path, or an experiment followed, in the same quotes, by launcher options.

examples:
  pinfold diff exp75 'exp108 --variant deep'
  pinfold diff exp75 exp108 --scale laptop
  pinfold diff runs/ID runs/OTHER
"""

import argparse
import typing

from pinfold.spec.node import Scale
from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A")
    parser.add_argument("b", metavar="B")
    scales = typing.get_args(Scale)
    parser.add_argument("--scale", choices=scales, help="of an experiment; default: full")


def run(options: argparse.Namespace) -> Result:
    return Workspace.diff(options.a, options.b, scale=options.scale or "full")

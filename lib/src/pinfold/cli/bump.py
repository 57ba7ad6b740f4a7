"""Move an experiment's pin or a dependency, if that leaves its numbers as they were.

The smoke scale is trained before and after, in a scratch copy. If a single bit moves, nothing is
changed and the exit code is 1, unless --accept is given.

examples:
  pinfold bump exp108
  pinfold bump exp108 --package numpy==2.4.0
  pinfold bump exp108 --package labkit
  pinfold bump exp200 --package exp199/cooldown
  pinfold bump --all --bisect
"""

import argparse

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiments", nargs="*", metavar="EXP", help="a name or folder; default: this folder")
    add("--all", action="store_true", help="every experiment that is not frozen")
    add("--to", metavar="COMMIT", help="the new pin; default: HEAD, unless --package is given")
    text = "move a package, tool, environment or published result; or NAME==VERSION, NAME@COMMIT"
    add("--package", action="append", default=[], metavar="NAME", help=text)
    add("--accept", action="store_true", help="make the change even if the numbers move")
    add("--bisect", action="store_true", help="name the commit that moved them")


def run(options: argparse.Namespace) -> Result:
    return Workspace.bump(
        options.experiments,
        every=options.all,
        to=options.to,
        packages=options.package,
        accept=options.accept,
        bisect=options.bisect,
    )

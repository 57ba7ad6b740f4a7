"""List an experiment's launches, each with its note, changes, result and cost.

A LAUNCH is an id, the start of one, or a launch's whole note. Restoring first saves today's files.

examples:
  pinfold history exp108
  pinfold history exp108 --cluster coreweave --diff 3f2a
  pinfold history exp108 --restore baseline
"""

import argparse

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiment", nargs="?", default=".", metavar="EXP", help="default: the current folder")
    add("--store", metavar="URL", help="default: the profile's, else the experiment's runs/")
    add("--cluster", metavar="NAME|FILE", help="the profile whose store to read")
    add("--diff", metavar="LAUNCH", help="show how it changed the code of the launch before")
    add("--restore", metavar="LAUNCH", help="put its code back, committed or not")
    add("--to", metavar="FOLDER", help="restore into this new folder instead")


def run(options: argparse.Namespace) -> Result:
    names = ("store", "cluster", "diff", "restore", "to")
    return Workspace.history(options.experiment, **{name: getattr(options, name) for name in names})

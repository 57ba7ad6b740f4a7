"""Make a published result again, under its own pin, if its files are gone.

The experiment is taken from the commit that published it. Exits 1 if the bytes come out otherwise.

examples:
  pinfold restore exp199/cooldown
  pinfold restore exp199/cooldown@3f2a9c41d07be815 --store s3://bucket/runs
"""

import argparse

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="RESULT", help="EXPERIMENT/NAME, with @ID for a version that a lock has")
    add("--store", metavar="URL", help="default: the store that it was published in")
    add("--cluster", metavar="NAME|FILE", help="default: the profile that it was published with")


def run(options: argparse.Namespace) -> Result:
    return Workspace.restore(options.name, store=options.store, cluster=options.cluster)

"""Check every stored file against the hash that was taken when it was written.

It takes stores, single runs or artifacts, and corpora that `pinfold stage` wrote. It changes
nothing, and exits 1 on any fault.

examples:
  pinfold verify experiments/exp108/runs
  pinfold verify s3://bucket/runs --json
"""

import argparse

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stores", nargs="+", metavar="STORE", help="a folder or a URL")


def run(options: argparse.Namespace) -> Result:
    return Workspace.verify(options.stores)

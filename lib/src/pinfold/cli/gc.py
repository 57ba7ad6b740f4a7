"""List unreferenced caches, old checkpoints and replaced artifacts; free them with --delete.

It never touches a live run, an export, a published result, a run's latest checkpoint, or a
checkpoint or an artifact that another node needs.

examples:
  pinfold gc
  pinfold gc --store s3://bucket/runs --delete
"""

import argparse

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--store", action="append", metavar="URL", help="default: every experiment's runs/")
    add("--days", type=float, default=7, help="spare what was in use this recently; default: 7")
    add("--delete", action="store_true", help="delete what is listed")


def run(options: argparse.Namespace) -> Result:
    return Workspace.gc(options.store or (), days=options.days, delete=options.delete)

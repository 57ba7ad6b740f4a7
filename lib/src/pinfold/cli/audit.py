"""Report everything that could keep an experiment from reproducing. Exits 1 on any fault.

A comment `audit: allow` lets its line pass. To audit before each commit:
  git config core.hooksPath .githooks

examples:
  pinfold audit
  pinfold audit ~/my-experiments --json
"""

import argparse
from pathlib import Path

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")


def run(options: argparse.Namespace) -> Result:
    return Workspace.audit(options.folder)

"""Show each experiment, how far its pin is behind, and its results.

examples:
  pinfold list
  pinfold list --json
"""

import argparse

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing, since this command has no options of its own."""


def run(options: argparse.Namespace) -> Result:
    return Workspace.list_experiments()

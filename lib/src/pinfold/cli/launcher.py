"""`launch`: the command line of an experiment's `launch.py`."""

import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from pinfold.cli.command import Result, run_command
from pinfold.cli.options import Options
from pinfold.cli.selection import Runs, Selection
from pinfold.cli.verbs import VERBS


def main(function: Runs, folder: Path, arguments: Sequence[str] | None = None) -> int:
    given = sys.argv[1:] if arguments is None else arguments

    def command() -> Result:
        options = Options(function, given)
        verb = pkgutil.resolve_name(f"pinfold.cli.{VERBS[options.verb].function}")
        result: Result = verb(Selection(function, folder, options))
        return result

    return run_command(command, given)

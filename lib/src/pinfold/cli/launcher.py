"""`launch`: the command line of an experiment's `launch.py`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from pinfold.cli import measuring, planning, report, reproduce, training, watching
from pinfold.cli.frame import Result, run_command
from pinfold.cli.options import Options
from pinfold.cli.selection import Runs, Selection

_VERBS = {
    "run": training.run,
    "plan": planning.plan,
    "export": training.export,
    "reproduce": reproduce.launcher_verb,
    "report": report.launcher_verb,
    "status": watching.status,
    "logs": watching.logs,
    "metrics": measuring.metrics,
    "benchmark": measuring.benchmark,
    "stop": watching.stop,
}


def main(function: Runs, folder: Path, arguments: Sequence[str] | None = None) -> int:
    given = sys.argv[1:] if arguments is None else arguments

    def command() -> Result:
        options = Options(function, given)
        return _VERBS[options.verb](Selection(function, folder, options))

    return run_command(command, given)

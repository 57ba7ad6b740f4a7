"""pinfold's public names. This list is the compatibility promise; all else may change."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from pinfold.pins.bytecode import keep_bytecode
from pinfold.spec.data import Data, Source
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.execution import Checkpoints, Execution, Mesh, Profiler
from pinfold.spec.model import RopeScaling, Transformer
from pinfold.spec.optimizer import AdamW, Divergence, Schedule
from pinfold.spec.run import Run, Scale, sweep
from pinfold.spec.training import Init, Training

__all__ = [
    "AdamW",
    "Checkpoints",
    "Data",
    "Divergence",
    "Execution",
    "Init",
    "InputError",
    "Mesh",
    "PinfoldError",
    "Profiler",
    "RopeScaling",
    "Run",
    "Scale",
    "Schedule",
    "Source",
    "Training",
    "Transformer",
    "launch",
    "sweep",
]


def launch(runs: Callable[..., Iterable[Run] | Run]) -> NoReturn:
    """Run the command line of the `launch.py` that calls this, and exit.

    `runs` takes the scale and returns the experiment's runs. Each further parameter, with a type
    and a default, becomes an option, and its docstring opens `--help`.
    """
    keep_bytecode()
    from pinfold.cli.launcher import main

    sys.exit(main(runs, Path(sys._getframe(1).f_globals["__file__"]).resolve().parent))
